//! The text form of graphs, as in `.any` files. `docs/text-format.md` describes it.

mod defined;
mod dims;
mod exprs;
mod lex;
mod ops;
mod parse;
mod print;
mod signature;

pub use defined::Defined;
pub use print::Print;

/// Why text is not a graph.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
pub struct ParseError {
    /// The line, counted from 1.
    pub line: usize,
    /// The column in characters, counted from 1.
    pub column: usize,
    /// What is wrong there.
    pub message: String,
}

type Result<T, E = ParseError> = std::result::Result<T, E>;
pub use signature::check_signature;
