use tracekiln::prelude::*;

pub fn mistake(x: Tensor) {
    let _ = x.reshape(2.0).softmax(1.0);
}

fn main() {}
