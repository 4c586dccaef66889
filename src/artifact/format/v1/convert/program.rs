//! The parts of programs. Loading one fails if it has an import, or a product of dtypes, that this runtime lacks.

use crate::artifact::format::v1::normalize::Normalizer;
use crate::artifact::format::v1::program as v1;
use crate::artifact::format::v1::stored::{Stored, as_numbers, same_fields, same_variants};
use crate::base::{DType, Result, bail, ensure};
use crate::graph::NodeNumber;
use crate::program::cpu::{
    Axis, Choice, Import, ImportId, Kernel, LeftLayout, LeftMatrix, Location, Loop, Matmul, RightLayout, RightMatrix,
    RoutineId, Sharing, Stage, Target, Tuning,
};
use crate::program::{Check, Fault, HeldId, Notes, Output, Place, SizeId, Slot, SlotId};

as_numbers!(SizeId, RoutineId, ImportId, SlotId, HeldId, NodeNumber);

same_fields! {
    v1::Output => Output { place, shape, last_use }
    v1::Notes => Notes { traffic, nodes, results }
    v1::Tuning => Tuning { rows, threads, choice }
    v1::Choice => Choice { doublings, sharing, panels }
    v1::Loop => Loop { routine, operands, columns, divisible, work, check, label }
    v1::Check => Check { fault, origin }
    v1::LeftLayout => LeftLayout<SizeId> { rows, depth }
    v1::Axis => Axis<SizeId> { count, stride }
}

same_variants! {
    v1::Target => Target { X86_64V2, X86_64V3, X86_64V4, Aarch64 }
    v1::Sharing => Sharing { Alone, ByBlocks, ByStage }
    v1::Stage => Stage { Loop(a), Matmul(a) }
    v1::RightLayout => RightLayout<SizeId> { Strided { row, column }, Panels { stride }, Pairs { stride } }
}

impl Stored<Import> for String {
    fn store(import: &Import) -> String {
        import.name().into()
    }

    fn load(self, _: &mut Normalizer) -> Result<Import> {
        self.parse()
    }
}

impl Stored<Slot> for Vec<u32> {
    fn store(slot: &Slot) -> Vec<u32> {
        Stored::store(&slot.sizes)
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Slot> {
        Ok(Slot { sizes: self.load(sizes)? })
    }
}

impl Stored<Location> for v1::Place {
    fn store(location: &Location) -> v1::Place {
        match *location {
            Location::Whole(Place::Held(held)) => v1::Place::Held(held.0),
            Location::Whole(Place::Constant(constant)) => v1::Place::Constant(constant.0),
            Location::Whole(Place::Workspace(slot)) => v1::Place::Workspace(slot.0),
            Location::Scratch { slot, row_bytes } => v1::Place::Scratch { slot: slot.0, row_bytes: row_bytes.0 },
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Location> {
        Ok(match self {
            v1::Place::Held(held) => Location::Whole(Place::Held(held.load(sizes)?)),
            v1::Place::Constant(constant) => Location::Whole(Place::Constant(constant.load(sizes)?)),
            v1::Place::Workspace(slot) => Location::Whole(Place::Workspace(slot.load(sizes)?)),
            v1::Place::Scratch { slot, row_bytes } => {
                Location::Scratch { slot: slot.load(sizes)?, row_bytes: row_bytes.load(sizes)? }
            }
        })
    }
}

impl Stored<Place> for v1::Place {
    fn store(place: &Place) -> v1::Place {
        Stored::store(&Location::Whole(*place))
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Place> {
        let Location::Whole(place) = self.load(sizes)? else { bail!(Format, "a value in scratch leaves its kernel") };
        Ok(place)
    }
}

impl Stored<Kernel> for v1::Kernel {
    fn store(kernel: &Kernel) -> v1::Kernel {
        v1::Kernel {
            rows: kernel.rows.0,
            period: kernel.matrix_rows.0,
            scratch: Stored::store(&kernel.scratch),
            stages: Stored::store(&kernel.stages),
            tunings: Stored::store(&kernel.tunings),
            notes: Stored::store(&kernel.notes),
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Kernel> {
        Ok(Kernel {
            // The program numbers its kernels once it has them all.
            number: 0,
            rows: SizeId(self.rows),
            matrix_rows: SizeId(self.period),
            scratch: self.scratch.load(sizes)?,
            stages: self.stages.load(sizes)?,
            tunings: self.tunings.load(sizes)?,
            notes: self.notes.load(sizes)?,
            skips: Vec::new(),
        })
    }
}

impl Stored<Matmul> for v1::Matmul {
    fn store(matmul: &Matmul) -> v1::Matmul {
        v1::Matmul {
            gemm: matmul.gemm.0,
            columns: matmul.columns.0,
            depth: matmul.depth.0,
            left: v1::Matrix {
                place: Stored::store(&matmul.left_value),
                dtype: Stored::store(&matmul.right.element.dtype().widened()),
                offset: Stored::store(&matmul.left.offset),
                layout: Stored::store(&matmul.left.layout),
            },
            right: v1::Matrix {
                place: Stored::store(&matmul.right_value),
                dtype: Stored::store(&matmul.right.element.dtype()),
                offset: Stored::store(&matmul.right.offset),
                layout: Stored::store(&matmul.right.layout),
            },
            precision: Stored::store(&matmul.precision),
            product: Stored::store(&matmul.product),
            joined: matmul.joined,
            epilogue: Stored::store(&matmul.epilogue),
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Matmul> {
        let (left, right) = (self.left, self.right);
        let (left_dtype, right_dtype): (DType, DType) = (left.dtype.load(sizes)?, right.dtype.load(sizes)?);
        ensure!(left_dtype == right_dtype.widened(), DType, "the GEMM cannot multiply {left_dtype} by {right_dtype}");
        Ok(Matmul {
            gemm: ImportId(self.gemm),
            columns: SizeId(self.columns),
            depth: SizeId(self.depth),
            left_value: left.place.load(sizes)?,
            left: LeftMatrix { offset: left.offset.load(sizes)?, layout: left.layout.load(sizes)? },
            right_value: right.place.load(sizes)?,
            right: RightMatrix {
                element: right_dtype.try_into()?,
                offset: right.offset.load(sizes)?,
                layout: right.layout.load(sizes)?,
                quantized: None,
            },
            depthwise: None,
            precision: self.precision.load(sizes)?,
            product: self.product.load(sizes)?,
            joined: self.joined,
            epilogue: self.epilogue.load(sizes)?,
        })
    }
}

impl Stored<Fault> for v1::Fault {
    fn store(fault: &Fault) -> v1::Fault {
        match fault {
            Fault::Index { size } => v1::Fault::Index { size: Stored::store(size) },
            Fault::ZeroDivisor => v1::Fault::ZeroDivisor,
            Fault::Refused { .. } => unreachable!("only a GPU's kernel refuses an element"),
        }
    }

    fn load(self, sizes: &mut Normalizer) -> Result<Fault> {
        Ok(match self {
            v1::Fault::Index { size } => Fault::Index { size: size.load(sizes)? },
            v1::Fault::ZeroDivisor => Fault::ZeroDivisor,
        })
    }
}
