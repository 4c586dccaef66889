use tracekiln::prelude::*;

pub fn mistake(function: AotFunction, x: Tensor) {
    let _ = function.call::<_, Tensor>(x);
}

fn main() {}
