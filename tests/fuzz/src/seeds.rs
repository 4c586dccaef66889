//! Small artifacts that between them use every primitive.

use serde_json::Value;
use tracekiln::prelude::*;

const HEADER: usize = 24;
const ALIGNMENT: usize = 64;

pub struct Seed {
    pub file: Vec<u8>,
    pub inputs: Vec<Tensor>,
}

pub fn all() -> Vec<Seed> {
    let weight = Tensor::randn([9, 4], DType::F32, 0);
    let gain = Global::new("gain", (Tensor::scalar(2f32), 3usize));
    let blocks = weight.quantize(tracekiln::Quantization::Q4_1);
    let functions: [&(dyn Fn(&Tensor, &Tensor) -> Tensor + Sync); 9] = [
        &|x, _| x.linear(&weight, None).gelu(),
        &|x, _| x.transpose(0, 1).softmax(-1).flip(0).cast(DType::F16),
        &|x, i| x.index_select(1, i).pad([0, 0, 1, 2], 0.5).sum(0),
        &|x, i| x.index_copy(1, i, &x.narrow(1, 1, 2)) * gain.get().0,
        &|x, i| (x.argmax(-1).unsqueeze(1) % (i + 1)).reshape((x.size(0) / 2, -1)),
        &|x, _| x.matmul(&x.narrow(0, x.size(0).min(3), x.size(0) / 3).transpose(0, 1)),
        &|x, _| cond(&x.sum(..).gt(0), || x.exp(), || x.lt(1).where_cond(x, 2)),
        &|x, _| scan(x.select(0, 0), x, |total, row| (&total + row, total)).1,
        &|x, i| x.linear(&blocks, None).sum(..) + i.embedding(&blocks),
    ];
    let inputs = vec![Tensor::randn([6, 4], DType::F32, 1), Tensor::from_vec(vec![3i64, 0], [2])];
    let example = [Tensor::fake((Dim::dynamic("n", 1..=20), 4), DType::F32), inputs[1].clone()];
    let seed = |function: &(dyn Fn(&Tensor, &Tensor) -> Tensor + Sync)| {
        let mut file = Vec::new();
        compile(|x: &[Tensor]| vec![function(&x[0], &x[1])]).aot_compile(&example).unwrap().write(&mut file).unwrap();
        Seed { file, inputs: inputs.clone() }
    };
    functions.into_iter().map(seed).collect()
}

impl Seed {
    fn split(&self) -> (Value, &[u8]) {
        let end = HEADER + u32::from_le_bytes(self.file[12..16].try_into().unwrap()) as usize;
        (serde_json::from_slice(&self.file[HEADER..end]).unwrap(), &self.file[end.next_multiple_of(ALIGNMENT)..])
    }

    pub fn graph(&self) -> &[u8] {
        let (manifest, sections) = self.split();
        let [offset, length] =
            ["offset", "length"].map(|key| manifest["functions"][0]["variants"][0]["graph"][key].as_u64().unwrap());
        &sections[offset as usize..][..length as usize]
    }

    /// The file with another graph. A build for fuzzing does not look at checksums.
    pub fn with_graph(&self, graph: &[u8]) -> Vec<u8> {
        let (mut manifest, sections) = self.split();
        let section = &mut manifest["functions"][0]["variants"][0]["graph"];
        (section["offset"], section["length"]) =
            (sections.len().next_multiple_of(ALIGNMENT).into(), graph.len().into());
        let manifest = manifest.to_string();
        let mut file =
            [&self.file[..12], &(manifest.len() as u32).to_le_bytes(), &[0; 8], manifest.as_bytes()].concat();
        for piece in [sections, graph] {
            file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
            file.extend_from_slice(piece);
        }
        file
    }
}
