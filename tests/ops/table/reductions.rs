use super::Row;

const LAST: &str =
    "T[2,5]; T[4,3]!; f32[]; f32[3,0]; f32[0,3]; f32[3,1]; ^f32[3,37]; f64[3,4]=2,0,2,-1,0,3,0,3,0,0,0,0";
const SEVERAL: &str = "f32[2,3,4]; ^f64[2,3,4]; f32[1,2,1]; f32[0,2,2]; f32[2,2]";
const MIDDLE: &str = "f32[2,3,9]; f32[2,27,5]; i32[2,3,9]; f32[2,0,3]; f32[3]";

pub fn all() -> Vec<Vec<Row>> {
    rows! {
        Close {
            |x| x.sum(-1) => "x.sum(-1)", LAST;
            |x| x.sum(1) => "x.sum(1)", MIDDLE;
            |x| x.sum_keepdim([0, 2]) => "x.sum((0, 2), keepdim=True)", SEVERAL;
            |x| x.sum(..) => "x.sum()", SEVERAL, "f32[]";
            |x| x.sum([0, -2]) => "x.sum((0, -2))", "f32[2,2]";
        }
        Close {
            |x| x.nansum(-1) => "x.nansum(-1)", LAST;
            |x| x.nansum_keepdim([0, 2]) => "x.nansum((0, 2), True)", SEVERAL;
        }
        Close {
            |x| x.prod(-1) => "x.prod(-1)",
                "f64[2,4]=2,0,2,-1,0,3,0,3; T[2,5]; T[3,3]!; f32[]; f32[3,0]; f32[0,3]; f32[3,1]; ^f32[3,37]";
            |x| x.prod(..) => "x.prod()", "f32[2,3]; i32[0]";
            |x| x.prod_keepdim(1) => "x.prod(1, True)", "f32[2,3,4]; f32[2,0,3]; f32[3]";
        }
        Close {
            |x| x.mean_keepdim(-1) => "x.mean(-1, keepdim=True)", LAST;
            |x| x.mean([0, 2]) => "x.mean((0, 2))", SEVERAL;
        }
        Close {
            |x| x.var(-1, 1) => "x.var(-1, correction=1)", "T[2,5]; F[3,3]!; f32[]; f32[3,0]; f32[3,1]; ^f32[3,37]";
            |x| x.var_keepdim([0, 2], 0) => "x.var((0, 2), correction=0, keepdim=True)", SEVERAL;
        }
        Close {
            |x| x.std(-1, 1) => "x.std(-1, correction=1)", "T[2,5]; F[3,3]!; f32[]; f32[3,0]; f32[3,1]";
            |x| x.std_keepdim([0, 2], 0) => "x.std((0, 2), correction=0, keepdim=True)", SEVERAL;
        }
        Close {
            |x| x.norm(-1, 2.0) => "torch.linalg.vector_norm(x, 2.0, -1)", LAST;
            |x| [0.0, 1.0, 3.0, -1.5].map(|p| x.norm_keepdim([0, 2], p))
                => "[torch.linalg.vector_norm(x, p, (0, 2), True) for p in (0.0, 1.0, 3.0, -1.5)]", SEVERAL;
            |x| [0.5, -0.5, 1.5].map(|p| x.norm(-1, p))
                => "[torch.linalg.vector_norm(x, p, -1) for p in (0.5, -0.5, 1.5)]",
                "f32[3]=0,-4,-1; f64[2,2]=0,0,1,2";
            |x| x.norm(-1, 0.0) => "torch.linalg.vector_norm(x, 0.0, -1)", "f32[3]=0,-4,-1";
            |x| [f64::INFINITY, f64::NEG_INFINITY].map(|p| x.norm(-1, p))
                => "[torch.linalg.vector_norm(x, p, -1) for p in (inf, -inf)]", "f32[4,3]!; f32[3,0]";
        }
        Close {
            |x| x.logsumexp(-1) => "x.logsumexp(-1)", LAST, "f32[2,2]=-inf";
            |x| x.logsumexp([0, 2]) => "x.logsumexp((0, 2))", SEVERAL;
            |x| x.logsumexp_keepdim(1) => "x.logsumexp(1, True)", MIDDLE;
        }
        Exact {
            |x| x.count_nonzero(-1) => "x.count_nonzero(-1)", LAST;
            |x| x.count_nonzero_keepdim(1) => "x.count_nonzero(1).unsqueeze(1)", MIDDLE;
        }
        Close {
            |x| x.amax(-1) => "x.amax(-1)", LAST;
            |x| x.amax_keepdim([0, 2]) => "x.amax((0, 2), True)", SEVERAL;
        }
        Close {
            |x| x.amin(-1) => "x.amin(-1)", LAST;
            |x| x.amin(1) => "x.amin(1)", MIDDLE;
            |x| x.amin_keepdim([0, 2]) => "x.amin((0, 2), True)", SEVERAL;
        }
        Exact {
            |x| x.argmax(-1) => "x.argmax(-1)", LAST;
            |x| x.argmax(..) => "x.argmax()", SEVERAL;
            |x| x.argmax_keepdim(1) => "x.argmax(1, True)", MIDDLE;
        }
        Exact {
            |x| x.argmin(-1) => "x.argmin(-1)", LAST;
            |x| x.argmin_keepdim(1) => "x.argmin(1, True)", MIDDLE;
        }
        Close {
            |x| x.max(-1) => "x.max(-1)", LAST;
            |x| x.max_keepdim(1) => "x.max(1, True)", MIDDLE;
        }
        Close {
            |x| x.min(-1) => "x.min(-1)", LAST;
            |x| x.min_keepdim(1) => "x.min(1, True)", MIDDLE;
        }
        Exact {
            |x| x.any(-1) => "x.any(-1).bool()", LAST;
            |x| x.any([0, 2]) => "x.any((0, 2))", SEVERAL;
            |x| x.any_keepdim(1) => "x.any(1, True)", MIDDLE;
        }
        Exact {
            |x| x.all(-1) => "x.all(-1).bool()", LAST;
            |x| x.all_keepdim([0, 2]) => "x.all((0, 2), True)", SEVERAL;
        }
        Tied {
            |x| x.cumsum(-1) => "x.cumsum(-1)", LAST;
            |x| x.cumsum(1) => "x.cumsum(1)", MIDDLE, "f32[3,2]";
        }
        Exact { |x| x.cumprod(-1) => "x.cumprod(-1)", LAST; }
        Tied { |x| x.logcumsumexp(-1) => "x.logcumsumexp(-1)", LAST, "f32[4]=-inf,-inf,-900,900"; }
        Tied {
            |x| x.cummax(-1) => "x.cummax(-1)", LAST, "f32[6]=1,1,nan,2,nan,0";
            |x| x.cummax(1) => "x.cummax(1)", MIDDLE;
        }
        Tied { |x| x.cummin(-1) => "x.cummin(-1)", LAST; }
        Exact { |x| x.diff(-1) => "x.diff(dim=-1)", LAST; }
        Exact {
            |x, b| x.bucketize(b, false) => "torch.bucketize(x, b)", "f32[7] f32[6]/; T[12]! T[3]=0,1,3; f32[] f32[0]; f32[2] f32[1,1]";
            |x, b| x.bucketize(b, true) => "torch.bucketize(x, b, right=True)", "f32[12]! i64[3]=0,1,3";
        }
        Exact {
            |s, x| s.searchsorted(x, false) => "torch.searchsorted(s, x)",
                "f32[6]/ f32[7]; T[5]=0,1,1,3,7 T[2,12]!; f32[2,3]=-1,0,2 f32[2,9]; f32[0] f32[2]; f32[2,3]=0 f32[3,3]; f32[] f32[1]";
            |s, x| s.searchsorted(x, true) => "torch.searchsorted(s, x, right=True)", "f32[3,4]=-2,0,0,1 f64[3,12]!";
        }
        Exact {
            |x| x.sort(-1, false) => "x.sort(dim=-1, descending=False, stable=True)", LAST, "T[24]!";
            |x| x.sort(1, true) => "x.sort(dim=1, descending=True, stable=True)", MIDDLE, "F[1,24]!";
        }
        Exact { |x| x.argsort(0, true) => "x.argsort(dim=0, descending=True, stable=True)", "i8[7,3]; f32[]"; }
        Exact {
            |x| x.topk(2, -1, true) => "x.topk(2, -1, largest=True)",
                "F[2,5]~; i32[2,5]~; f32[6]!; ^f32[3,20]~; f32[0,2]; f32[1]; f32[]";
            |x| x.topk(1, 0, false) => "x.topk(1, 0, largest=False)", "f32[5,2]~; f32[]";
            |x| x.topk(0, 0, false) => "x.topk(0, 0, largest=False)", "f32[5,2]";
        }
        Exact {
            |x| x.median(-1) => "x.median(-1)", LAST, "f32[2,6]=1,nan,0,nan,2,3,5,4,4,4,1,9";
            |x| x.median_keepdim(1) => "x.median(1, True)", MIDDLE, "f32[1,4,2]";
        }
    }
}
