//! Requests that wait are joined, and each still gets its own answer.

use serde_json::{Value, json};
use tracekiln::Artifact;
use tracekiln::prelude::*;

use crate::server::{Reply, Server, inference};
use crate::{Served, input, one_row, refusal_at_start, rows, times, while_busy, with_spin};

/// The replies to `bodies` when all wait together, and how many calls answered them.
fn joined(server: &Server, bodies: &[Value]) -> (Vec<Reply>, usize) {
    let requests: Vec<_> = bodies.iter().map(|body| inference("main", body, b"")).collect();
    let (replies, calls) = while_busy(server, &requests, "call_requests_count{model=\"main\"}");
    for (reply, body) in replies.iter().zip(bodies) {
        let alone = server.infer("main", body);
        assert_eq!((reply.status, reply.json()), (alone.status, alone.json()));
    }
    (replies, calls)
}

fn copies(count: usize) -> Vec<Value> {
    (0..count).map(|number| one_row(number as f64)).collect()
}

#[test]
fn waiting_requests_are_joined_only_if_asked_and_up_to_each_limit() -> Result<()> {
    for (flags, calls) in [("", 12), ("--batch=main", 2), ("--batch=main --max-batch 5", 3)] {
        let server = Served::new(with_spin(times(2.0)?)?, &format!("--workers 1 {flags}"));
        let (replies, made) = joined(&server, &copies(12));
        assert_eq!((made, &replies[7].ok()["outputs"][0]["data"]), (calls, &json!([14.0, 2.0])), "{flags}");
    }
    Ok(())
}

#[test]
fn only_requests_that_agree_in_all_but_their_rows_are_joined() -> Result<()> {
    let x = Tensor::fake((Dim::dynamic("rows", 0..=64), Dim::dynamic("length", 1..=9)), DType::F32);
    let f = compile(|x: &Tensor, scale: &Tensor, shift: &Dim| (x.softmax(1) * scale + *shift, x.sum(1)));
    let f = f.aot_compile((&x, &Tensor::scalar(0f32), &Dim::dynamic("shift", 0..9)))?;
    let server = Served::new(with_spin(f)?, "--workers 1 --batch=main");
    let body = |(seed, [rows, length, scale, shift]): (usize, [usize; 4])| {
        let data = Tensor::randn([rows, length], DType::F32, seed).to_vec::<f32>().unwrap();
        let others = [input("args.1", "FP32", &[], json!(scale)), input("args.2", "INT64", &[], json!(shift))];
        json!({"inputs": [input("args.0", "FP32", &[rows, length], json!(data)), others[0], others[1]]})
    };
    let kinds = [[3, 1, 0], [4, 1, 0], [3, 2, 0], [3, 1, 1]];
    let all = [2, 0, 5].into_iter().flat_map(|rows| kinds.map(|[length, scale, shift]| [rows, length, scale, shift]));
    let (replies, calls) = joined(&server, &all.enumerate().map(body).collect::<Vec<_>>());
    assert_eq!((calls, &replies[9].ok()["outputs"][0]["shape"]), (kinds.len(), &json!([5, 4])));
    Ok(())
}

#[test]
fn a_bad_index_fails_only_its_own_request() -> Result<()> {
    let (table, ids) = (Tensor::randn([10, 3], DType::F32, 0), Tensor::fake((Dim::dynamic("rows", 1..),), DType::I64));
    let server = Served::new(
        with_spin(compile(|ids: &Tensor| ids.embedding(&table)).aot_compile(&ids)?)?,
        "--workers 1 --batch=main",
    );
    let bodies = [0, 1, 2, 99, 4, 5, 6, 7].map(|id| json!({"inputs": [input("args.0", "INT64", &[1], json!([id]))]}));
    let (replies, calls) = joined(&server, &bodies);
    replies[3].assert_refused(400, "99");
    assert_eq!((replies.iter().filter(|reply| reply.status == 200).count(), calls), (7, 3));
    Ok(())
}

#[test]
fn a_variant_for_one_row_keeps_no_request_from_a_batch() -> Result<()> {
    let single = compile(|x: &Tensor| x * 2.0).aot_compile(&Tensor::fake([1, 2], DType::F32))?;
    let server = Served::new(with_spin(single.or(times(2.0)?))?, "--workers 1 --batch=main");
    assert_eq!(joined(&server, &copies(8)).1, 1);
    Ok(())
}

#[test]
fn a_variant_whose_rows_cannot_be_cut_apart_gets_no_batch() -> Result<()> {
    let wide = Tensor::fake((Dim::dynamic("rows", 1..=8), 3), DType::F32);
    let pairs = compile(|x: &Tensor| x.matmul(&x.t())).aot_compile(&wide)?;
    let server = Served::new(with_spin(times(2.0)?.or(pairs))?, "--workers 1 --batch=main");
    let bodies = [1, 2, 3].map(|first| json!({"inputs": [input("args.0", "FP32", &[1, 3], json!([first, 0, 0]))]}));
    let (replies, calls) = joined(&server, &bodies);
    assert_eq!((calls, &replies[2].ok()["outputs"][0]["data"]), (3, &json!([9.0])));
    Ok(())
}

#[test]
fn a_function_whose_rows_cannot_be_cut_apart_is_refused() -> Result<()> {
    let of = |f: fn(&Tensor) -> Vec<Tensor>| compile(f).aot_compile(&rows());
    let x = rows();
    for (function, cause) in [
        (of(|x| vec![x.sum(0)])?, "result[0] is f32[2], whose first axis is no dynamic size"),
        (of(|x| vec![x + 1, x.t()])?, "result[1] is f32[2, rows], whose first axis is not rows"),
        (of(|x| vec![x.matmul(&x.t())])?, "f32[rows, rows], whose shape other rows change"),
        (of(|x| vec![x.index_select(1, &x.sum(0).gt(0).nonzero().flatten(0, 1))])?, "whose shape other rows change"),
        (of(|_| Vec::new())?, "it returns no tensor"),
        (
            compile(|x: &Tensor, y: &Tensor| x + y.t()).aot_compile((&x, &Tensor::fake((2, x.size(0)), DType::F32)))?,
            "f32[2, rows], where rows is not first",
        ),
    ] {
        let refusal = refusal_at_start(Artifact::from(function), "--batch");
        assert!(refusal.contains("\"main\": --batch cannot join") && refusal.contains(cause), "{refusal}");
    }
    Ok(())
}
