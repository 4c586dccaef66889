use tracekiln::prelude::*;

use super::Row;

const CUBES: &str = "f32[2,3,4]; ^i64[2,3,4]; f16[1,1,1]; bool[2,0,3]; f32[3]; f32[]";
const SHEETS: &str = "T[3,4]; f32[3,4]!; ^f32[2,5,3]; f32[0,3]; f32[3,0]; f32[1,1]; f32[4]; f32[]";
const LIKE: &str = "T[2,3]; f32[]; f32[0,2]";

pub fn creation() -> Vec<Vec<Row>> {
    rows! {
        Exact { |x| Tensor::zeros(x.shape(), x.dtype()) => "torch.zeros(x.shape, dtype=x.dtype)", LIKE; }
        Exact { |x| Tensor::ones(x.shape(), x.dtype()) => "torch.ones(x.shape, dtype=x.dtype)", LIKE; }
        Exact {
            |x| Tensor::full([2], 2.5, x.dtype()) => "torch.full([2], 2.5, dtype=x.dtype)", LIKE;
            |x| Tensor::full([2], 300, x.dtype()) => "torch.full([2], 300, dtype=x.dtype)", "T[]";
            |x| Tensor::full([2], -1, x.dtype()) => "torch.full([2], -1, dtype=x.dtype)", "T[]";
            |x| Tensor::full([2], -1e9, x.dtype()) => "torch.full([2], -1e9, dtype=x.dtype)", "T[]";
            |x| Tensor::full([2], f64::INFINITY, x.dtype()) => "torch.full([2], inf, dtype=x.dtype)", "T[]";
            |x| Tensor::full([2], x.size(0), x.dtype()) => "torch.full([2], len(x), dtype=x.dtype)",
                "u8[255]=0; u8[300]=0";
            |x| Tensor::full([-1], 0, x.dtype()) => "torch.full([-1], 0, dtype=x.dtype)", "f32[]";
        }
        Exact { |x| x.zeros_like() => "torch.zeros_like(x)", LIKE; }
        Exact { |x| x.ones_like() => "torch.ones_like(x)", LIKE; }
        Exact { |x| x.full_like(7) => "torch.full_like(x, 7)", LIKE; }
        Exact {
            |x| Tensor::arange(2, x.size(0), x.dtype()) => "torch.arange(2, len(x), dtype=x.dtype)",
                "T[9]; f32[2]; f32[1]";
        }
        Exact {
            |x| Tensor::arange_step(0.0, 1.0, 0.3, x.dtype()) => "torch.arange(0.0, 1.0, 0.3, dtype=x.dtype)", "F[]";
            |x| Tensor::arange_step(9.0, 0.0, -2.0, x.dtype()) => "torch.arange(9, 0, -2, dtype=x.dtype)", "T[]";
            |x| Tensor::arange_step(0.0, 1.0, 0.0, x.dtype()) => "torch.arange(0, 1, 0, dtype=x.dtype)", "f32[]";
            |x| Tensor::arange_step(0.0, 1.0, -1.0, x.dtype()) => "torch.arange(0, 1, -1, dtype=x.dtype)", "f32[]";
        }
        Exact {
            |x| Tensor::linspace(-1.0, 2.0, x.size(0), x.dtype()) => "torch.linspace(-1, 2, len(x), dtype=x.dtype)",
                "F[5]; f32[12]; f32[1]; f32[0]; i64[4]";
            |x| Tensor::linspace(0.9, 4.9, 4, x.dtype()) => "torch.linspace(0.9, 4.9, 4, dtype=x.dtype)", "i64[]";
        }
        Exact { |x| Tensor::eye(x.size(0), 4, x.dtype()) => "torch.eye(len(x), 4, dtype=x.dtype)", "T[3]; f32[0]"; }
        Exact {
            |x, y| Tensor::meshgrid([x, y]) => "torch.meshgrid(x, y, indexing='ij')",
                "f32[2] f32[3]; i64[] i64[0]; f32[2] f64[2]";
        }
        Exact { |x| x.contiguous() => "x.contiguous()", CUBES; }
        Random { |x| Tensor::rand(x.shape(), x.dtype(), 7) => "torch.rand(x.shape, dtype=x.dtype)", LIKE; }
        Random {
            |x| Tensor::randn(x.shape(), x.dtype(), 7) => "torch.randn(x.shape, dtype=x.dtype)", LIKE, "f64[999]";
        }
        Random {
            |x| Tensor::randint(0, 9, x.shape(), x.dtype(), 7) => "torch.randint(0, 9, x.shape, dtype=x.dtype)", LIKE;
            |x| Tensor::randint(0, 99999, [2], x.dtype(), 7) => "torch.randint(0, 99999, [2], dtype=x.dtype)", "T[]";
            |x| Tensor::randint(3, 3, [2], x.dtype(), 7) => "torch.randint(3, 3, [2], dtype=x.dtype)", "i64[]";
        }
        Random { |x| Tensor::randperm(x.size(0), 7) => "torch.randperm(len(x))", "f32[9]; f32[0]"; }
        Random { |x| x.rand_like(7) => "torch.rand_like(x)", LIKE; }
        Random { |x| x.randn_like(7) => "torch.randn_like(x)", LIKE; }
        Random { |x| x.bernoulli(7) => "x.bernoulli()", "F[9]+; f32[]+; f32[0]"; }
        Random {
            |x| x.dropout(0.3, 7) => "F.dropout(x, 0.3)", "T[9]; f32[]";
            |x| x.dropout(1.5, 7) => "F.dropout(x, 1.5)", "f32[3]";
        }
        Random {
            |x| x.multinomial(3, false, 7) => "x.multinomial(3, False)",
                "T[2,5]+; f32[2]+; f32[4]=0; f32[4]=1,-1; f32[1,1,4]+";
            |x| x.multinomial(3, true, 7) => "x.multinomial(3, True)", "f32[2]+; f32[3,4]+; f32[2]=1,nan";
        }
    }
}

pub fn views() -> Vec<Vec<Row>> {
    rows! {
        Exact {
            |x| x.reshape((-1, 2)) => "x.reshape(-1, 2)", CUBES;
            |x| x.reshape((0, -1)) => "x.reshape(0, -1)", "f32[0,3]";
            |x| x.reshape(()) => "x.view(())", "f32[1,1]; f32[2]";
        }
        Exact { |x| x.flatten(1, -1) => "x.flatten(1, -1)", CUBES; }
        Exact { |x| x.unflatten(-1, (2, -1)) => "x.unflatten(-1, (2, -1))", CUBES; }
        Exact { |x| x.unsqueeze(-2) => "x.unsqueeze(-2)", CUBES; }
        Exact {
            |x| x.squeeze([0, -1]) => "x.squeeze((0, -1))", CUBES;
            |x| x.squeeze(..) => "x.squeeze()", "f32[1,2,1]; f32[]";
        }
        Exact { |x| x.permute([2, 0, 1]) => "x.permute(2, 0, 1)", CUBES; }
        Exact { |x| x.transpose(0, -1) => "x.transpose(0, -1)", CUBES; }
        Exact { |x| x.t() => "x.t()", "f32[2,3]; f32[3]; f32[]; f32[1,2,3]"; }
        Exact { |x| x.movedim(0, -1) => "x.movedim(0, -1)", CUBES; }
        Exact { |x| x.expand((2, -1, 3)) => "x.expand(2, -1, 3)", "f32[4,1]; ^i8[1,0,3]; f32[2,2]; f32[]"; }
        Exact {
            |x| x.narrow(-1, 1, 2) => "x.narrow(-1, 1, 2)", CUBES;
            |x| x.narrow(0, -2, 2) => "x.narrow(0, -2, 2)", CUBES;
        }
        Exact {
            |x| x.slice(-1, 1, i64::MAX, 2) => "x[..., 1::2]", SHEETS, "f32[19]";
            |x| x.slice(0, -9, 99, 4) => "aten.slice(x, 0, -9, 99, 4)", "f32[5]; f32[12]";
            |x| x.slice(0, -3, -1, 1) => "x[-3:-1]", CUBES, "f32[9]";
            |x| x.slice(0, 5, 2, 3) => "x[5:2:3]", "f32[9]; f32[3]";
            |x| x.slice(0, 0, 2, 0) => "x[0:2:0]", "f32[9]";
        }
        Exact { |x| x.select(1, -1) => "x.select(1, -1)", CUBES; }
        Exact {
            |x| x.subscript((1.., Subscript::step(.., 2), 3)) => "x[1:, ::2, 3]", CUBES, "f32[3,5,4,2]; f32[1,0,4]";
            |x| x.subscript((Subscript::NEW_AXIS, -1, Subscript::ELLIPSIS, Subscript::range(1, -1),
                Subscript::NEW_AXIS))
                => "x[None, -1, ..., 1:-1, None]", CUBES, "f32[2,5]; f32[0,5]";
            |x| x.subscript((x.size(0) / 2.., Subscript::step(..x.size(1) - 1, 3), x.size(2) - 1))
                => "x[x.size(0) // 2:, :x.size(1) - 1:3, x.size(2) - 1]", "f32[5,8,2]; f32[1,1,1]";
            |x| x.subscript(-2..) => "x[-2:]", CUBES;
            |x| x.subscript(Subscript::ELLIPSIS) => "x[...]", "f32[]; f32[2]";
            |x| x.subscript(Subscript::step(.., 0)) => "x[::0]", "f32[2]";
            |x| x.subscript(Subscript::step(1, 2)) => "refused()", "f32[2]";
            |x| x.subscript(&[Subscript::ELLIPSIS; 2][..]) => "refused()", "f32[2]";
        }
        Exact { |x| x.flip([0, -1]) => "x.flip(0, -1)", CUBES; }
        Exact { |x| x.chunk::<3>(-1) => "x.chunk(3, -1)", "f32[2,6]; ^f32[2,8]; f32[3]; f32[0]; f32[]"; }
        Exact {
            |x| x.split(2, -1) => "x.split(2, -1)", CUBES, "f32[0]";
            |x| x.split(0, 0) => "x.split(0, 0)", "f32[2]; f32[0]";
        }
        Exact { |x| x.split_with_sizes([1, 0, 3], -1) => "x.split_with_sizes([1, 0, 3], -1)", CUBES; }
        Exact { |x| x.unbind(0) => "x.unbind(0)", CUBES; }
        Exact {
            |x| x.unfold(-1, 3, 2) => "x.unfold(-1, 3, 2)", CUBES, "f32[2,12]";
            |x| x.unfold(0, 1, 1) => "x.unfold(0, 1, 1)", "f32[3,5]; f32[]";
        }
        Exact {
            |x| x.diagonal(1, -2, -1) => "x.diagonal(1, -2, -1)", SHEETS;
            |x| x.diagonal(-1, 2, 0) => "x.diagonal(-1, 2, 0)", CUBES;
        }
        Exact { |x| x.as_strided([2, 3], [1, 2], 1) => "x.as_strided([2, 3], [1, 2], 1)", "f32[7]; i8[2,4]; f32[6]"; }
        Exact { |x| x.pixel_shuffle(2) => "F.pixel_shuffle(x, 2)", "f32[2,8,2,3]; ^u8[4,1,2]; f32[3,2,2]; f32[4,4]"; }
        Exact { |x| x.pixel_unshuffle(2) => "F.pixel_unshuffle(x, 2)", "f32[2,2,4,6]; ^u8[1,2,2]; f32[1,3,2]"; }
    }
}

pub fn joins() -> Vec<Vec<Row>> {
    const IMAGES: &str = "f32[2,3,4]; ^f64[1,2,4,3]; i32[1,3,3]; f32[1,1,1]; f32[0,1,3,3]; f32[1,3,2]";
    rows! {
        Exact {
            |x, y| Tensor::cat(&[x, y], -1) => "torch.cat([x, y], -1)",
                "T[2,3] T[2,1]; ^f32[2,3] i64[2,0]; f32[0] f16[2,2]; f32[2,3] f32[3,3]; f32[] f32[]; f32[2] f32[1,2]";
            |x| Tensor::cat(&[x; 0], 0) => "torch.cat([], 0)", "f32[]";
        }
        Exact {
            |x, y| Tensor::stack(&[x, y], -1) => "torch.stack([x, y], -1)",
                "f32[2,3] i8[2,3]; f32[] f32[]; f32[2] f32[3]";
        }
        Exact {
            |x| x.repeat([2, 1, 3]) => "x.repeat(2, 1, 3)", CUBES, "f32[1,1,1,1]";
            |x| x.repeat([0]) => "x.repeat(0)", "f32[2]";
            |x| x.repeat([-1]) => "x.repeat(-1)", "f32[2]";
        }
        Exact { |x| x.tile([2, 2]) => "x.tile(2, 2)", CUBES; }
        Exact { |x| x.repeat_interleave(2, 1) => "x.repeat_interleave(2, 1)", CUBES; }
        Exact {
            |x, counts| x.repeat_interleave(counts, 1) => "x.repeat_interleave(counts, 1)",
                "T[2,4] i64[4]=0,3,0,1; ^f32[2,3] i32[3]<3; f32[2,3] i64[1]=2; f32[2,3] i64[]=0; f32[2,0] i64[0]",
                "f32[2,3] i64[2]=1; f32[2,2] i64[2]=3,-1; f32[2,2] f32[2]=1; f32[2,2] i64[1,2]=1";
        }
        Exact {
            |x| x.roll(1, -1) => "x.roll(1, -1)", CUBES;
            |x| x.roll(-7, 1) => "x.roll(-7, 1)", CUBES;
        }
        Exact {
            |x| x.pad([1, 2, 0, 1], 1.0) => "F.pad(x, [1, 2, 0, 1], value=1.0)", SHEETS;
            |x| x.pad([-1, 2, 1, -2], 0) => "F.pad(x, [-1, 2, 1, -2])", "f32[3,4]; f32[1,4]";
            |x| x.pad([1, 2, 3], 0) => "F.pad(x, [1, 2, 3])", "f32[3,4]";
        }
        Exact {
            |x| x.pad([2, 1, 0, 2], PadMode::Reflect) => "F.pad(x, [2, 1, 0, 2], 'reflect')", IMAGES;
            |x| x.pad([-1, 3], PadMode::Reflect) => "F.pad(x, [-1, 3], 'reflect')", "f32[2,4]";
            |x| x.pad([1; 6], PadMode::Reflect) => "F.pad(x, [1] * 6, 'reflect')", "f32[1,2,2,2]";
        }
        Exact {
            |x| x.pad([2, 1, 0, 2], PadMode::Replicate) => "F.pad(x, [2, 1, 0, 2], 'replicate')", IMAGES;
            |x| x.pad([1; 6], PadMode::Replicate) => "F.pad(x, [1] * 6, 'replicate')", "f32[1,1,2,2]";
        }
        Exact {
            |x| x.pad([2, 1, 0, 2], PadMode::Circular) => "F.pad(x, [2, 1, 0, 2], 'circular')", IMAGES;
            |x| x.pad([-1, 2], PadMode::Circular) => "F.pad(x, [-1, 2], 'circular')", "f32[2,4]";
        }
        Exact {
            |x| x.tril(0) => "x.tril(0)", SHEETS;
            |x| x.tril(-1) => "x.tril(-1)", "f32[4,3]";
        }
        Exact { |x| x.triu(1) => "x.triu(1)", SHEETS; }
    }
}
