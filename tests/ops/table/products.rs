use tracekiln::prelude::*;

use super::Row;

const HEADS: &str = "T[1,2,3,4] T[1,2,5,4] T[1,2,5,2]; ^f32[7,9] ^f32[3,9] f32[3,19]; \
    f32[2,2,1,4] f32[1,1,3,4] f32[1,1,3,4]; \
    f32[0,3,4] f32[0,2,4] f32[0,2,4]; f32[3,4] f32[0,4] f32[0,2]; f32[3,4] f32[2,3] f32[2,3]; \
    f32[3,4] f64[2,4] f32[2,4]";

pub fn all() -> Vec<Vec<Row>> {
    rows! {
        Close {
            |x, y| x.matmul(y) => "x @ y", "T[2,3] T[3,4]; f32[3] f32[3]; f32[3] f32[2,3,2]; f32[2,2,3] f32[3]",
                "f32[2,1,2,3] f32[3,3,2]; ^f32[7,19] ^f32[19,17]; f32[2,0] f32[0,3]; f32[0,2] f32[2,3]; \
                 f32[1,1] f32[1,1]",
                "f32[3,3]! f32[3,2]; i32[4,3]! i32[3,4]!; f32[] f32[3]; f32[2,3] f32[2,3]; f32[2,2] f64[2,2]; \
                 f32[2,1,1] f32[3,1,1]";
        }
        Close { |x, y| x.mm(y) => "x.mm(y)", "f32[2,3] f32[3,4]; f32[3] f32[3,4]; f32[1,2,3] f32[3,4]"; }
        Close { |x, y| x.bmm(y) => "x.bmm(y)", "T[2,2,3] T[2,3,2]; f32[1,2,3] f32[2,3,2]; f32[2,3] f32[3,2]"; }
        Close { |x, y| x.dot(y) => "x.dot(y)", "T[5] T[5]; f32[0] f32[0]; f32[2] f32[3]; f32[1,2] f32[2]"; }
        Exact { |x, y| x.outer(y) => "x.outer(y)", "f32[2] i64[3]; f32[0] f32[2]; f32[1,2] f32[2]"; }
        Close {
            |x, a, b| x.addmm(a, b) => "x.addmm(a, b)",
                "T[4] T[2,3] T[3,4]; f32[] f32[2,0] f32[0,3]; f32[3,4] f32[2,3] f32[3,4]";
        }
        Close { |x, a, b| x.baddbmm(a, b) => "x.baddbmm(a, b)", "T[4] T[2,2,3] T[2,3,4]; f32[1] f32[2,3] f32[3,4]"; }
        Close {
            |x, w, b| x.linear(w, b) => "F.linear(x, w, b)",
                "T[2,3] T[4,3] T[4]; ^f32[2,3,19] f32[17,19] f32[17]; f32[3] f32[1,3] f32[1]; f32[0,3] f32[2,3] f32[2]",
                "f32[2,3] f32[3,2] f32[3]; f32[2,3] f32[4,3] f32[3]; f32[2,3] f64[4,3] f64[4]";
        }
        Close {
            |x, y| Tensor::einsum("bqd,bkd->bqk", &[x, y]) => "torch.einsum('bqd,bkd->bqk', x, y)",
                "T[2,2,3] T[2,4,3]; ^f32[1,2,3] f32[2,4,1]; f32[2,2,0] f32[2,1,0]; f32[2,2,3] f32[2,2,4]; \
                 f32[2,3] f32[2,2,3]";
            |x, y| Tensor::einsum("...ij, j...k", &[x, y]) => "torch.einsum('...ij, j...k', x, y)",
                "f32[2,1,2,3] f32[3,4,2]; f32[2,3] f32[3,2]";
            |x, y| Tensor::einsum("i,j->ji", &[x, y]) => "torch.einsum('i,j->ji', x, y)", "f32[2] f32[3]";
            |x, y| Tensor::einsum("ab,cb->", &[x, y]) => "torch.einsum('ab,cb->', x, y)", "f32[2,3] f32[4,3]";
            |x, y, z| Tensor::einsum("bn,anm,bm->ba", &[x, y, z]) => "torch.einsum('bn,anm,bm->ba', x, y, z)",
                "f32[2,3] f32[4,3,2] f32[2,2]";
            |x| Tensor::einsum("iji->ij", &[x]) => "torch.einsum('iji->ij', x)", "f32[3,2,3]; f32[3,2,2]";
            |x| Tensor::einsum("ii", &[x]) => "torch.einsum('ii', x)", "f32[3,3]; i32[3,3]";
            |x| Tensor::einsum("bA...", &[x]) => "torch.einsum('bA...', x)", "f32[2,3,4]; f32[2]";
            |x| Tensor::einsum("...i->i", &[x]) => "torch.einsum('...i->i', x)", "f32[2,3,4]";
            |x| Tensor::einsum("i->ii", &[x]) => "torch.einsum('i->ii', x)", "f32[2]";
            |x| Tensor::einsum("i->j", &[x]) => "torch.einsum('i->j', x)", "f32[2]";
            |x| Tensor::einsum("i,j", &[x]) => "torch.einsum('i,j', x)", "f32[2]";
            |x| Tensor::einsum("i1", &[x]) => "torch.einsum('i1', x)", "f32[2,2]";
        }
        Close {
            |q, k, v| q.scaled_dot_product_attention(k, v, None) => "F.scaled_dot_product_attention(q, k, v)", HEADS;
            |q, k, v, m| q.scaled_dot_product_attention(k, v, m) => "F.scaled_dot_product_attention(q, k, v, m)",
                "f32[2,3,4] f32[2,5,4] f32[2,5,2] bool[3,5]; f32[2,3,4] f32[2,5,4] f32[2,5,2] f32[2,1,5]",
                "f32[2,4] f32[2,4] f32[2,2] bool[2,2]=0,0,1,0; f32[2,4] f32[2,4] f32[2,2] bool[2,3]; \
                 f32[2,4] f32[2,4] f32[2,2] i32[2,2]";
        }
        Close {
            |q, k, v| q.scaled_dot_product_attention(k, v, AttentionOptions::new().causal(true).scale(0.3))
                => "F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)", HEADS;
        }
        Close {
            |q, k, v| q.scaled_dot_product_attention(k, v, AttentionOptions::new().grouped(true).causal(true))
                => "F.scaled_dot_product_attention(q, k, v, enable_gqa=True, is_causal=True)",
                "f32[2,6,3,4] f32[2,2,3,4] f32[2,2,3,5]; f32[4,1,4] f32[2,3,4] f32[1,3,2]; \
                 f32[3,2,4] f32[2,2,4] f32[2,2,4]";
        }
        Close {
            |q, k, v| [0.0, 1.0].map(|p| q.scaled_dot_product_attention(k, v, AttentionOptions::new().dropout(p, 7)))
                => "[F.scaled_dot_product_attention(q, k, v, dropout_p=p) for p in (0.0, 1.0)]",
                "f32[2,3,4] f32[2,5,4] f32[2,5,2]";
            |q, k, v| q.scaled_dot_product_attention(k, v, AttentionOptions::new().dropout(1.5, 7))
                => "F.scaled_dot_product_attention(q, k, v, dropout_p=1.5)", "f32[2,3,4] f32[2,5,4] f32[2,5,2]";
        }
        Close {
            |x| x.normalize(-1, 2.0, 1e-12) => "F.normalize(x, 2.0, -1, 1e-12)", "T[2,5]; f32[3]=0; f32[0,2]; f32[]";
        }
        Close {
            |x, y| x.cosine_similarity(y, -1, 1e-8) => "F.cosine_similarity(x, y, -1, 1e-8)",
                "T[2,5] T[5]; f32[3]=0 f32[3]; f32[2,1] f64[2,3]; f32[2] f32[3]";
        }
        Close {
            |x, y| x.cdist(y, 2.0) => "torch.cdist(x, y, 2.0)",
                "f32[2,3,4] f32[2,4]; ^f64[3,2] f64[1,2]; f32[0,2] f32[3,2]; f32[2,3] f32[2,1]; f32[3] f32[3]; \
                 i32[1,1] i32[1,1]";
            |x, y| [0.0, 0.5, 1.0, 1.5, f64::INFINITY].map(|p| x.cdist(y, p))
                => "[torch.cdist(x, y, p) for p in (0.0, 0.5, 1.0, 1.5, inf)]",
                "f32[1,3]=1,2,3 f32[1,3]=1,6,4; f64[2,2]=1,2,3,5 f64[1,2]=1,2";
        }
        Close { |x| x.pdist(1.0) => "F.pdist(x, 1.0)", "f32[4,3]; f64[1,3]; f32[0,2]; f32[3]"; }
    }
}
