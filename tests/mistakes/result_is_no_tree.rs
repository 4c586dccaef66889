use tracekiln::prelude::*;

pub fn mistake(function: AotFunction, x: Tensor) {
    let _ = function.call::<_, std::fs::File>(&x);
}

fn main() {}
