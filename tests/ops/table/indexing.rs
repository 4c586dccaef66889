use tracekiln::prelude::*;

use super::Row;

const SCATTERS: &str = "T[3,4] i64[3,5]<4 T[3,5]; ^f32[3,4,3] i64[2,3,2]<4 f32[3,3,4]; \
    f32[2,3,9] i64[2,5,9]<3 f32[2,5,9]; \
    f32[3,4]! i64[3,4]<4 f32[3,4]!; f32[3,4] i64[3,0] f32[3,0]; f32[3,4] i64[3,1]=4 f32[3,1]; \
    f32[3,4] i64[3,1]=-1 f32[3,1]; f32[3,4] i64[4,1]<4 f32[4,1]; f32[3,4] i64[3,2]<4 f32[3,1]; \
    f32[3,4] i64[3,2]<4 f64[3,2]; f32[3,4] f32[3,2]<4 f32[3,2]";
const SLICES: &str = "T[4,3] i64[2]=3,0 T[2,3]; ^f32[4,19] i64[]=1 f32[1,19]; f32[4,3] i64[0] f32[0,3]; \
    f32[] i64[1]=0 f32[]; \
    f32[4,3] i64[1]=4 f32[1,3]; f32[4,3] i64[2]<4 f32[3,3]; f32[4,3] i64[1]=0 f32[1,2]";
const MASKS: &str =
    "T[3,4] bool[3,4]; ^f32[3,4] bool[4]; f32[] bool[]; f32[0,2] bool[2]; f32[3] bool[2]; f32[3] f32[3]";
const DISTINCT: &str = "T[3,4]<5; ^f32[2,9]+; f32[5]=inf,2,-inf,inf,2; f32[0,2]; f32[]";

pub fn all() -> Vec<Vec<Row>> {
    rows! {
        Exact {
            |x, i| x.gather(-1, i) => "x.gather(-1, i)", "T[3,4] i64[2,5]<4; ^f32[3,4] i32[3,1]<4; f32[] i64[]=0",
                "f32[3,4] i64[3,0]; f32[3] i64[1]=3; f32[3] i64[1]=-1; f32[3,4] i64[4,1]<4; f32[3,4] i64[2]<4; \
                 f32[3] u8[1]=0";
        }
        Exact {
            |x, i| x.index_select(0, i) => "x.index_select(0, i)",
                "T[3,4] i64[5]<3; ^f32[3,19] i32[]=2; f32[] i64[1]=0",
                "f32[3,4] i64[0]; f32[3] i64[1]=3; f32[3] i64[1]=-1; f32[3] i64[1,1]=0; f32[0,2] i64[1]=0";
        }
        Exact {
            |x, i| x.take(i) => "x.take(i)", "^f32[3,4] i64[2,3]<12; f32[] i64[]=0; f32[2] i64[0]; f32[2] i64[1]=2";
        }
        Exact {
            |x, i, j| x.index([Some(i), None, Some(j)]) => "x[i, :, j]",
                "T[3,2,4] i64[2,1]<3 i64[3]<4; ^f32[3,2,4,2] i32[1]=1 i64[3]<4; f32[3,2,4] i64[0] i64[1]=0",
                "f32[3,2,4] i64[1]=0 i64[1]=4; f32[3,2,4] i64[2]<3 i64[3]<4; f32[3,2] i64[1]=0 i64[1]=0";
            |x, i, j| x.index([None, Some(i), Some(j)]) => "x[:, i, j]", "f32[2,3,4,2] i64[2,1]<3 i64[3]<4";
            |x, i| x.index([i]) => "aten.index(x, [i])", "f32[3,4] i64[2,2]<3; f32[3] f32[1]=0";
        }
        Exact {
            |ids, w| ids.embedding(w) => "F.embedding(ids, w)",
                "i64[2,3]<4 T[4,2]; i32[]=1 ^f32[4,19]; i64[0] f32[4,2]; i64[1]=4 f32[4,2]; i64[1]=-1 f32[4,2]; \
                 i64[1]=0 f32[4]";
        }
        Exact {
            |ids, w| ids.embedding_with_padding_idx(w, 1) => "F.embedding(ids, w, padding_idx=1)",
                "i64[2,3]=1,0,1,3 T[4,2]; i32[]=1 ^f32[4,19]; i64[0] f32[4,2]; i64[1]=0 f32[1,2]; i64[1]=4 f32[4,2]";
            |ids, w| ids.embedding_with_padding_idx(w, -3) => "F.embedding(ids, w, padding_idx=-3)",
                "i64[4]=1,0,1,3 f32[4,2]; i64[1]=0 f32[2,2]";
        }
        Tied {
            |ids, w, at| ids.embedding_bag(w, at, Reduction::Mean) => "F.embedding_bag(ids, w, at, mode='mean')",
                "i64[6]<4 F[4,3] i64[4]=0,2,2,5; i64[2]<4 f32[4,3] i64[2]=0,2; i64[1]=4 f32[4,3] i64[1]=0";
            |ids, w, at| ids.embedding_bag(w, at, Reduction::Amax) => "F.embedding_bag(ids, w, at, mode='max')",
                "i64[6]<4 f32[4,3] i64[4]=0,2,2,5";
            |ids, w, at| ids.embedding_bag(w, at, Reduction::Sum) => "F.embedding_bag(ids, w, at, mode='sum')",
                "i64[4]<4 f32[4,1] i64[3]=0,1,3; i64[4]<4 f32[4,1] i64[3]=0,3,1; i64[4]<4 f32[4,1] i64[1]=1";
        }
        Exact { |x| x.one_hot(4) => "F.one_hot(x, 4)", "i64[2,3]<4; i64[]=3; i64[0]; i64[1]=4; i64[1]=-1; f32[2]<4"; }
        Exact {
            |x, i, y| x.scatter(1, i, y) => "x.scatter(1, i, y)", SCATTERS;
            |x, i| x.scatter(-1, i, 2) => "x.scatter(-1, i, 2)", "T[3,4] i64[2,2]<4; f32[] i64[]=0";
        }
        Exact { |x, i, y| x.scatter_add(1, i, y) => "x.scatter_add(1, i, y)", SCATTERS; }
        Tied {
            |x, i, y| x.scatter_reduce(1, i, y, Reduction::Amax, false)
                => "x.scatter_reduce(1, i, y, 'amax', include_self=False)", SCATTERS;
            |x, i, y| [true, false].map(|own| x.scatter_reduce(0, i, y, Reduction::Mean, own))
                => "[x.scatter_reduce(0, i, y, 'mean', include_self=s) for s in (True, False)]", "T[4] i64[5]<3 T[5]";
            |x, i, y| [Reduction::Sum, Reduction::Prod, Reduction::Amin].map(|how| x.scatter_reduce(0, i, y, how, false))
                => "[x.scatter_reduce(0, i, y, r, include_self=False) for r in ('sum', 'prod', 'amin')]",
                "T[4] i64[5]<3 T[5]";
        }
        Exact {
            |x, i, y| x.index_copy(0, i, y) => "x.index_copy(0, i, y)", SLICES;
            |x, i, y| { let mut x = x.clone(); x.index_copy_(0, i, y); x } => "x.index_copy_(0, i, y)", SLICES,
                "f32[3] i64[1]=1 f32[]";
        }
        Exact {
            |x, i, y| x.index_add(0, i, y) => "x.index_add(0, i, y)", SLICES, "f32[2,19] i64[5]<2 f32[5,19]";
            |x, y| x.index_add(1, &Tensor::zeros([y.size(1)], DType::I64), y)
                => "x.index_add(1, torch.zeros(y.shape[1], dtype=torch.long), y)", "f32[2,1] f32[2,19]";
        }
        Exact {
            |x, i| x.index_fill(-1, i, 2) => "x.index_fill(-1, i, 2)",
                "T[2,4] i64[2]<4; f32[] i64[]=0; f32[3] i64[1]=3";
            |x, i, v| x.index_fill(0, i, v) => "x.index_fill(0, i, v)",
                "f32[2]=0 i64[2]=0 f32[]; f64[3,2] i64[3]=2,0,2 f64[]; f32[] i64[]=0 f32[]; f32[2] i64[1]=0 f32[1]";
        }
        Exact {
            |x, i, j, y| x.index_put([i, j], y, true) => "x.index_put([i, j], y, accumulate=True)",
                "T[3,4] i64[5]<3 i64[5]<2 T[5]; ^f32[3,4,2] i64[2,1]<3 i64[3]<4 f32[2]; f32[3,4] i64[0] i64[0] f32[]",
                "f32[3,4] i64[1]=0 i64[1]=4 f32[]; f32[3,4] i64[2]<3 i64[2]<4 f32[3]; \
                 f32[3,4] i64[1]=0 i64[1]=0 f64[1]";
            |x, i, j, y| x.index_put([Some(i), None, Some(j)], y, false) => "aten.index_put(x, [i, None, j], y)",
                "f32[3,2,4] i64[2]=2,0 i64[2]<4 f32[2,2]";
            |x, i, y| x.index_put([None, Some(i)], y, false) => "aten.index_put(x, [None, i], y)",
                "f32[2,4,3] i64[2]=3,1 f32[2,3]";
        }
        Exact {
            |x, y| x.slice_scatter(y, -1, 1, 6, 2) => "x.slice_scatter(y, -1, 1, 6, 2)",
                "T[2,7] T[2,3]; ^f32[2,4] f64[2,2]; f32[1] f32[0]; f32[2,7] f32[2,2]";
        }
        Exact {
            |x, y| x.select_scatter(y, 0, -1) => "x.select_scatter(y, 0, -1)",
                "T[2,3] T[3]; f32[1] f32[]; f32[2,3] f32[2]; f32[0] f32[]";
        }
        Exact {
            |x, y| x.subscript_put((1.., Subscript::step(.., 2), 3), y) => "put(x, s[1:, ::2, 3], y)",
                "T[3,5,4] T[2,3]; ^f32[2,3,5,2] f64[2]; f32[3,5,4] f32[]; f32[3,5,4] f32[1,1,2,1]; f32[1,2,4] f32[1]",
                "f32[3,5,4] f32[2]; f32[3,5,4] f32[2,2,3]; f32[3,5,3] f32[]; f32[3,5] f32[]";
            |x, y| x.subscript_put((Subscript::NEW_AXIS, -1, Subscript::ELLIPSIS, ..x.size(-1) / 2), y)
                => "put(x, s[None, -1, ..., :x.size(-1) // 2], y)", "f32[2,3,5] f32[3,1]; f32[2,4] f32[1,2]";
            |x, y| x.subscript_put(.., y) => "put(x, s[:], y)", "f32[2,3] f32[3]; i32[2] f32[2]; f32[] f32[]";
            |x| x.subscript_put((.., Subscript::range(1, -1)), 300) => "put(x, s[:, 1:-1], 300)", "T[2,4]; f32[2,1]";
        }
        Exact {
            |c, x, y| c.where_cond(x, y) => "torch.where(c, x, y)",
                "bool[12] T[12]! T[]; bool[2,1] ^i32[2,3] f16[3]; bool[] f32[0] f32[]; f32[2] f32[2] f32[2]";
            |c| c.where_cond(1, 0.5) => "torch.where(c, 1, 0.5)", "bool[5]";
            |c, x| c.where_cond(x, 300) => "torch.where(c, x, 300)", "bool[5] T[5]";
            |c, x| c.where_cond(x, -1e9) => "torch.where(c, x, -1e9)", "bool[5] T[5]";
        }
        Exact {
            |x, m| x.masked_fill(m, 2) => "x.masked_fill(m, 2)", MASKS, "f32[3] bool[2,3]";
            |x, m| x.masked_fill(m, -1e9) => "x.masked_fill(m, -1e9)", "T[3] bool[3]";
            |x, m| x.masked_fill(m, x.dtype().least()) => "x.masked_fill(m, torch.finfo(x.dtype).min)",
                "F[3] bool[3]=1,0";
        }
        Exact {
            |x, m, y| x.masked_scatter(m, y) => "x.masked_scatter(m, y)",
                "T[2,3] bool[3] T[6]; f32[] bool[]=1 f32[2,2]; f32[2] bool[2]=0 f32[0]; f32[3] bool[3]=1 f32[2]; \
                 f32[1] bool[1] f64[1]";
        }
        Exact {
            |x| x.nonzero_static(4) => "x.nonzero_static(size=4)", "T[2,3]; f32[12]!; i32[2,2,2]<2; f32[0,2]; f32[]";
        }
        Exact { |x| x.nonzero() => "x.nonzero()", "T[2,3]; f32[12]!; ^i32[2,2,2]<2; f32[0,2]; f32[]=1; f32[]=0"; }
        Exact { |x, m| x.masked_select(m) => "x.masked_select(m)", MASKS; }
        Exact {
            |x, m| x.index([m]) => "x[m]", "f32[3,4,2] bool[3,4]; f32[3,4] bool[3]=0";
            |x, m, y| x.index_put([m], y, false) => "x.index_put([m], y)", "f32[3,4,2] bool[3,4] f32[2]";
        }
        Exact { |x| x.detach().unique() => "torch.unique(x.detach())", DISTINCT; }
        Exact {
            |x| x.detach().unique_with_inverse_and_counts()
                => "torch.unique(x.detach(), return_inverse=True, return_counts=True)", DISTINCT;
        }
        Exact { |x| x.detach().unique_consecutive() => "torch.unique_consecutive(x.detach())", DISTINCT; }
        Exact {
            |x, n| x.narrow(0, 0, n.to_dim(..)) => "x.narrow(0, 0, int(n))",
                "T[4,2] i64[]=3; f32[4] u8[1]=0; f32[4] i32[1,1]=4; f32[4] i64[]=5; f32[4] i64[]=-1; f32[4] i64[2]=1";
        }
    }
}
