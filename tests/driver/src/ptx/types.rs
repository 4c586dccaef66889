//! The types that instructions and declarations name.

/// How the bits of a type are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float,
}

/// A fundamental type. The formats that only `cvt` and `mma` know are matched by name there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    pub bits: u32,
}

impl Type {
    pub const PRED: Self = Self { class: Class::Predicate, bits: 1 };
    pub const B16: Self = Self { class: Class::Bits, bits: 16 };
    pub const B32: Self = Self { class: Class::Bits, bits: 32 };
    pub const U32: Self = Self { class: Class::Unsigned, bits: 32 };
    pub const U64: Self = Self { class: Class::Unsigned, bits: 64 };
    pub const F32: Self = Self { class: Class::Float, bits: 32 };
    pub const F64: Self = Self { class: Class::Float, bits: 64 };

    /// Parses a name such as `u32`, without its dot.
    pub fn parse(name: &str) -> Option<Self> {
        let (class, bits) = match name.split_at_checked(1)? {
            ("p", "red") => return Some(Self::PRED),
            ("f", bits @ ("32" | "64")) => (Class::Float, bits),
            ("b", bits) => (Class::Bits, bits),
            ("u", bits) => (Class::Unsigned, bits),
            ("s", bits) => (Class::Signed, bits),
            _ => return None,
        };
        let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
        Some(Self { class, bits })
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    pub fn is_integer(self) -> bool {
        matches!(self.class, Class::Unsigned | Class::Signed)
    }

    /// Whether a register of this type may be an operand of type `operand`. In `ld`, `st` and `cvt` it `may_be_wider`.
    pub fn holds(self, operand: Self, may_be_wider: bool) -> bool {
        if self == Self::PRED || operand == Self::PRED {
            return self == operand;
        }
        let fits = self.bits == operand.bits || may_be_wider && self.bits > operand.bits;
        match (self.class, operand.class) {
            (Class::Bits, _) | (_, Class::Bits) => fits,
            (Class::Float, _) | (_, Class::Float) => self == operand,
            _ => fits,
        }
    }
}
