use tracekiln::prelude::*;

pub fn mistake() {
    struct Model(Tensor);
    let _ = compile(|model: &Model| model.0.relu());
}

fn main() {}
