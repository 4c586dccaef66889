use tracekiln::prelude::*;

pub fn mistake() {
    let _ = Tensor::from_vec(vec![101u32, 102], [2]);
}

fn main() {}
