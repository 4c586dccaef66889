//! Reads PTX text into the form that the interpreter runs.
//!
//! Every operand becomes a [`Slot`] of a warp's register file, immediates and special registers included, so running
//! an instruction involves no decoding. Functions cannot recurse, so their registers have fixed slots too.

mod decode;
mod lexer;
mod parser;
mod program;
mod scope;
mod statement;
mod types;
mod value;

pub use parser::parse;
pub use program::*;
pub use value::{Value, f16_to_f32};

/// Why a module is refused.
#[derive(Debug)]
pub struct ParseError {
    /// Counted from 1.
    pub line: u32,
    pub message: String,
}
