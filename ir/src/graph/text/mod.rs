//! The text form of graphs, as in `.any` files. `docs/text-format.md` describes it.

mod print;

pub use print::Print;
