//! Writes just enough of ONNX's protobuf to make files by hand, sound ones and others.

pub type Message = Vec<u8>;

pub const F32: u64 = 1;
pub const U8: u64 = 2;
pub const I8: u64 = 3;
pub const I64: u64 = 7;

fn varint(value: u64) -> Vec<u8> {
    if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], varint(value >> 7)].concat() }
}

pub fn number(tag: u64, value: u64) -> Message {
    [varint(tag << 3), varint(value)].concat()
}

pub fn field(tag: u64, bytes: impl AsRef<[u8]>) -> Message {
    [varint(tag << 3 | 2), varint(bytes.as_ref().len() as u64), bytes.as_ref().into()].concat()
}

fn names(tag: u64, list: &str) -> Message {
    list.split_whitespace().flat_map(|name| field(tag, name)).collect()
}

/// A graph is these parts, one after the other. Names have spaces between them.
pub fn node(op: &str, inputs: &str, outputs: &str, more: &[Message]) -> Message {
    let name = format!("{outputs}_node");
    field(1, [field(3, name), field(4, op), names(1, inputs), names(2, outputs), more.concat()].concat())
}

/// Each of `sizes` is a number or a name.
pub fn input(name: &str, dtype: u64, sizes: &str) -> Message {
    let size = |own: &str| field(1, own.parse().map_or_else(|_| field(2, own), |size| number(1, size)));
    let shape: Message = sizes.split_whitespace().flat_map(size).collect();
    field(11, [field(1, name), field(2, field(1, [number(1, dtype), field(2, shape)].concat()))].concat())
}

pub fn output(name: &str) -> Message {
    field(12, field(1, name))
}

pub fn weight(name: &str, dtype: u64, shape: &[u64], data: Message) -> Message {
    field(
        5,
        [field(8, name), number(2, dtype), shape.iter().flat_map(|&size| number(1, size)).collect(), data].concat(),
    )
}

pub fn floats(values: &[f32]) -> Message {
    field(9, values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
}

pub fn external(location: &str) -> Message {
    [field(13, [field(1, "location"), field(2, location)].concat()), number(14, 1)].concat()
}

pub fn integer_attribute(name: &str, value: u64) -> Message {
    field(5, [field(1, name), number(3, value), number(20, 2)].concat())
}

pub fn graph_attribute(name: &str, graph: &[Message]) -> Message {
    field(5, [field(1, name), field(6, graph.concat()), number(20, 5)].concat())
}

pub fn model(opset: u64, graph: &[Message]) -> Message {
    [number(1, 10), field(8, number(2, opset)), field(7, graph.concat())].concat()
}
