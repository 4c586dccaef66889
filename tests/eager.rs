//! Eager mode follows PyTorch's rules, and refuses bad input by name.

mod common;

use common::*;
use tracekiln::prelude::*;

#[test]
fn promotion_follows_pytorch() {
    use DType::*;
    let of = |dtype| Tensor::ones([2], dtype);
    for (a, b, expected) in
        [(Bool, U8, U8), (U8, I32, I32), (I64, F16, F16), (F16, BF16, F32), (F32, F64, F64), (I8, I64, I64)]
    {
        assert_eq!(((of(a) + of(b)).dtype(), (of(b) * of(a)).dtype()), (expected, expected));
    }
    // A number, or a tensor of rank 0, counts only if it is of a higher kind.
    assert_eq!(
        [(of(F16) * 2.0).dtype(), (of(U8) + 1).dtype(), (of(I32) + 0.5).dtype(), (of(Bool) + 1).dtype()],
        [F16, U8, F32, I64]
    );
    assert_eq!([(of(F32) + Tensor::scalar(1f64)).dtype(), (of(I32) + Tensor::scalar(1f64)).dtype()], [F32, F64]);
    assert_eq!(
        [(of(I32) / of(I32)).dtype(), of(U8).sum(..).dtype(), of(I64).sqrt().dtype(), of(BF16).mean(..).dtype()],
        [F32, I64, F32, BF16]
    );
}

#[test]
fn division_rounds_down() {
    let (a, b) = (vector(&[7i32, -7, 7, -7]), vector(&[2i32, 2, -2, -2]));
    for dtype in [DType::I8, DType::I64, DType::F32] {
        let operands = [a.cast(dtype), b.cast(dtype)];
        gives(|x| x[0].floor_divide(&x[1]), &operands, &[3.0, -4.0, -4.0, 3.0], 0.0);
        gives(|x| &x[0] % &x[1], &operands, &[1.0, 1.0, -1.0, -1.0], 0.0);
    }
    gives(|x| x[0].floor_divide(0.1), &[vector(&[1f64])], &[9.0], 0.0);
}

#[test]
fn composites_have_their_known_values() {
    let x = [vector(&[-1f32, 0.5, 2.0])];
    gives(|x| x[0].gelu(), &x, &[-0.15865525, 0.34573123, 1.95449974], 1e-6);
    gives(|x| x[0].gelu_tanh(), &x, &[-0.15880801, 0.34571401, 1.95459769], 1e-6);
    gives(|x| x[0].silu(), &x, &[-0.26894142, 0.31122967, 1.76159416], 1e-6);
    gives(|x| x[0].log_softmax(0), &x, &[-3.2413113, -1.7413113, -0.2413113], 1e-6);
    gives(|x| x[0].rms_norm(None, 0.0), &x, &[-0.75592895, 0.37796447, 1.51185789], 1e-6);
    gives(|x| x[0].var(.., 1), &x, &[2.25], 1e-6);
    gives(|x| x[0].clamp(0, 1).pow(2) + x[0].pow(3), &x, &[-1.0, 0.375, 9.0], 0.0);
    gives(|x| x[0].masked_fill(&x[0].lt(0), 9).chunk::<3>(0)[0].clone(), &x, &[9.0], 0.0);
    gives(|x| x[0].cast(DType::U8).lt(256), &x, &[1.0; 3], 0.0);
}

#[test]
fn attention_takes_a_mask_of_either_kind() {
    let inputs = [Tensor::zeros([2, 1], DType::F32), Tensor::zeros([3, 1], DType::F32), f32s(&[1.0, 2.0, 6.0], [3, 1])];
    let attends = Tensor::from_vec(vec![true, false, true, false, false, false], [2, 3]);
    for mask in [attends.where_cond(0.0, f64::NEG_INFINITY), attends] {
        gives(|x| x[0].scaled_dot_product_attention(&x[1], &x[2], &mask), &inputs, &[3.5, 0.0], 0.0);
    }
}

#[test]
fn data_goes_in_and_out_with_no_copy() -> Result<()> {
    let values = vec![1f32, 2.0, 3.0, 4.0];
    let address = values.as_ptr();
    let x = Tensor::from_vec(values, [2, 2]);
    assert_eq!(x.reshape([4]).as_slice::<f32>()?.as_ptr(), address);
    assert_eq!(x.transpose(0, 1).as_slice::<f32>()?, [1.0, 3.0, 2.0, 4.0]);

    let array = ndarray::Array::from_iter(0..24i32).into_shape_with_order((2, 3, 4)).unwrap();
    let sliced = array.clone().slice_move(ndarray::s![1.., .., ..]);
    for array in [array.clone().permuted_axes([2, 0, 1]), array.slice_move(ndarray::s![.., ..;-1, ..;2]), sliced] {
        assert_eq!(Tensor::from(array.view()).to_ndarray::<i32>()?, array.clone().into_dyn());
        assert_eq!(Tensor::from(array.clone()).to_ndarray::<i32>()?, array.into_dyn());
    }
    Ok(())
}

#[test]
fn wrong_shapes_and_dtypes_are_named_in_every_form() {
    use ErrorKind::*;
    let x = [random(&[2, 3], 0), random(&[4], 1), vector(&[1i64, 2])];
    fails(|x| &x[0] + &x[1], &x, Shape, &["add", "[2, 3]", "[4]", "eager.rs"]);
    fails(|x| x[0].reshape([-1, 4]), &x, Shape, &["[2, 3]", "[-1, 4]"]);
    fails(|x| x[0].reshape([-2, -3]), &x, Shape, &["negative"]);
    fails(|x| x[0].sum(2), &x, Shape, &["axis 2", "rank 2"]);
    fails(|x| x[0].sum([1, -1]), &x, Shape, &["twice"]);
    fails(|x| x[0].permute([0]), &x, Shape, &["[0]", "[2, 3]"]);
    fails(|x| x[0].narrow(1, 2, 2), &x, Index, &["narrow", "[2, 3]"]);
    fails(|x| x[0].narrow(1, i64::MAX, i64::MAX), &x, Index, &["narrow"]);
    fails(|x| x[0].narrow(1, 0, 0).amax(1), &x, Shape, &["empty"]);
    fails(|x| Tensor::cat(&[&x[0], &x[1]], 0), &x, Shape, &["cat", "[2, 3]", "[4]"]);
    fails(|x| x[0].linear(&x[0].transpose(0, 1), None), &x, Shape, &["linear", "[2, 3]", "[3, 2]"]);
    fails(|x| x[0].layer_norm(&x[1], None, 1e-5), &x, Shape, &["layer_norm", "[4]"]);
    fails(|x| x[2].matmul(&x[0]), &x, DType, &["i64", "f32"]);
    fails(|x| x[0].index_select(0, &x[1]), &x, DType, &["indices", "f32"]);
    fails(|x| x[2].softmax(0), &x, DType, &["softmax", "i64"]);
    fails(|x| x[0].where_cond(1, 2), &x, DType, &["bool", "f32"]);
    fails(|x| x[1].expand([1i64 << 40, 1 << 40, 4]), &x, Limit, &["2^48"]);
    fails(|x| x[1].expand([1i64 << 44, 4]).exp(), &x, Limit, &["allocate"]);
    fails(|x| x[0].reshape((x[0].size(0) / 0, 1)), &x, DivisionByZero, &["div"]);
}

#[test]
fn the_first_mistake_is_the_one_reported() {
    let (bad, line) = (Tensor::from_vec(vec![1f32; 5], [2, 3]), line!());
    assert_eq!((bad.dims(), bad.rank()), (vec![], 0));
    for later in [
        bad.matmul(&bad).sum(7),
        Tensor::zeros((bad.size(0) * 2, 3), DType::F32),
        random(&[2], 0).narrow(0, 0, bad.numel()),
    ] {
        let error = later.to_vec::<f32>().unwrap_err();
        assert_eq!((error.kind(), error.location()), (ErrorKind::Shape, Some((file!(), line))), "{error}");
    }
    refused(compile(|x: &Tensor| x + 1).call(&bad), ErrorKind::Shape, &["5 were given"]);
    refused(vector(&[1i32]).item::<f32>(), ErrorKind::DType, &["i32", "f32"]);
    refused(vector(&[1i32, 2]).item::<i32>(), ErrorKind::Shape, &["[2]"]);
}

#[test]
fn safetensors_round_trip_and_bad_files_are_named() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.safetensors");
    use DType::*;
    let tensors = [Bool, U8, I8, I32, I64, F16, BF16, F32, F64]
        .map(|dtype| (dtype.to_string(), (random(&[3, 5], 0) * 9).cast(dtype).transpose(0, 1)));
    tracekiln::save_safetensors(&path, tensors.clone())?;
    let loaded = tracekiln::load_safetensors(&path)?;
    for (name, tensor) in tensors {
        assert!(loaded[&name].dtype() == tensor.dtype() && loaded[&name].allclose(&tensor, 0.0, 0.0)?);
    }

    let bytes = std::fs::read(&path).unwrap();
    std::fs::write(&path, &bytes[..bytes.len() - 1]).unwrap();
    refused(tracekiln::load_safetensors(&path), ErrorKind::Format, &["w.safetensors"]);
    refused(tracekiln::load_safetensors(folder.path().join("absent")), ErrorKind::Io, &["absent"]);
    Ok(())
}

#[test]
fn tensors_print_their_values_and_type() {
    assert_eq!(format!("{:.1}", f32s(&[1.0, 2.0, 3.0, 4.0], [2, 2])), "[[1.0, 2.0],\n [3.0, 4.0]] f32[2, 2]");
    assert_eq!(Tensor::fake((Dim::dynamic("n", ..) * 2, 3), DType::I8).to_string(), "fake i8[2*n, 3]");
}

#[test]
fn a_bound_outside_the_dtype_does_not_wrap() {
    let bytes = [vector(&[0u8, 200])];
    gives(|x| x[0].clamp(-5, 256), &bytes, &[0.0, 200.0], 0.0);
    gives(|x| x[0].clamp_max(usize::MAX).cast(DType::F32).clamp_max(usize::MAX), &bytes, &[0.0, 200.0], 0.0);
    fails(|x| x[0].clamp_min(300), &bytes, ErrorKind::Argument, &["300", "u8"]);
    fails(|x| x[0].lt(u64::MAX), &bytes, ErrorKind::Argument, &["18446744073709551615"]);
    assert!(!random(&[4], u64::MAX).allclose(&random(&[4], u64::MAX - 1), 0.0, 0.0).unwrap());
}

#[test]
fn a_mistake_passes_through_a_shape_and_through_every_operand() {
    let (good, bad) = (random(&[2, 2, 2, 2], 0), random(&[3], 0).reshape([7]));
    let passed_on = [
        Tensor::zeros(bad.shape(), bad.dtype()),
        good.reshape(bad.shape()),
        good.conv2d(&bad, None, ConvOptions::new()),
        good.scatter_add(0, &bad, &good),
        good.index([&bad]),
        Tensor::einsum("i,i", &[&bad, &good]),
        bad.max_pool2d(2),
        bad.pad([1, 1], 0),
        bad.sort(0, true).1,
        good.group_norm(1, &bad, None, 0.1),
        bad.chunk::<2>(0)[1].clone(),
    ];
    passed_on.iter().for_each(|tensor| refused(tensor.check(), ErrorKind::Shape, &["cannot view [3] as [7]"]));
}

/// Narrow dtypes are worked in blocks, and so is an operand that repeats. These rows end within a third block.
#[test]
fn long_rows_of_every_dtype_meet_views_and_repeats() -> Result<()> {
    const LEN: usize = 9001;
    let element = |row: usize, column: usize| ((row + column * 7) % 11) as i64;
    let each = |f: &dyn Fn(usize, usize) -> i64| (0..2 * LEN).map(|at| f(at / LEN, at % LEN)).collect::<Vec<_>>();
    let (values, per_row) = (Tensor::from_vec(each(&element), [2, LEN]), Tensor::from_vec(vec![3i64, 5], [2, 1]));
    for dtype in [DType::U8, DType::I8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64] {
        let (x, per_row) = (values.cast(dtype), per_row.cast(dtype));
        let integers = |x: Tensor| x.cast(DType::I64).to_vec::<i64>();
        let factor = |row: usize| 3 + 2 * row as i64;
        assert_eq!(integers(&x * &per_row)?, each(&|row, column| element(row, column) * factor(row)), "{dtype}");
        let mirrored = each(&|row, column| element(row, column) + element(row, LEN - 1 - column));
        assert_eq!(integers(&x + x.flip(1))?, mirrored, "{dtype}");
        let is_above = each(&|row, column| (factor(row) > element(row, column)).into());
        assert_eq!(integers(per_row.gt(&x))?, is_above, "{dtype}");
        let sums = [0, 1].map(|row| (0..LEN).map(|column| element(row, column)).sum::<i64>());
        assert_eq!(integers(x.flip(1).cast(DType::F64).t().sum(0))?, sums, "{dtype}");
    }
    Ok(())
}
