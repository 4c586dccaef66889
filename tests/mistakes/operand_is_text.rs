use tracekiln::prelude::*;

pub fn mistake(x: Tensor) {
    let _ = x.pow("2");
}

fn main() {}
