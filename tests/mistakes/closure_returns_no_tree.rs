use tracekiln::prelude::*;

pub fn mistake() {
    struct Output(Tensor);
    let _ = compile(|x: &Tensor| Output(x.relu()));
}

fn main() {}
