use tracekiln::prelude::*;

pub fn mistake() {
    let _ = compile(|x: Tensor| x.relu());
}

fn main() {}
