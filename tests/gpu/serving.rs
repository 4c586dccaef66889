//! The server, on a GPU.

use serde_json::json;
use tracekiln::Gpu;
use tracekiln::prelude::*;

use crate::common::random;
use crate::server::Server;

#[test]
fn it_serves_from_a_gpu_through_a_reload_and_bad_indices() -> Result<()> {
    let (folder, table) = (tempfile::tempdir().unwrap(), random(&[16, 4], 0));
    let (file, ids) = (folder.path().join("model.kiln"), Tensor::fake((Dim::dynamic("rows", 1..),), DType::I64));
    let compiler = Compiler::new().gpus([Gpu::Sm80]);
    let save =
        |factor: f64| compiler.compile(|ids: &Tensor| ids.embedding(&table) * factor).aot_compile(&ids)?.save(&file);
    save(2.0)?;
    let server = Server::start(&file, "--device cuda --batch");
    let check = |id: usize, factor: f64| {
        let reply = server
            .infer("main", &json!({"inputs": [{"name": "args.0", "datatype": "INT64", "shape": [1], "data": [id]}]}));
        if id >= 16 {
            return reply.assert_refused(400, &id.to_string());
        }
        let got: Vec<f32> = serde_json::from_value(reply.ok()["outputs"][0]["data"].take()).unwrap();
        assert_eq!(got, (table.select(0, id) * factor).to_vec::<f32>().unwrap());
    };
    let all_at_once =
        |factor| std::thread::scope(|scope| (0..20).for_each(|id| drop(scope.spawn(move || check(id, factor)))));
    all_at_once(2.0);
    save(3.0)?;
    server.wait_for("loads_total{outcome=\"success\"}", 2);
    all_at_once(3.0);
    assert!(server.metric("gpu_bytes") > 0.0);
    Ok(())
}
