//! Fuzzes the parser of `.any` files, with graphs and with operator definitions.

#![no_main]

use anyshape_graph::{Defined, Graph};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(text) = str::from_utf8(bytes) else { return };
    drop(Defined::parse_all(text));
    if let Ok(graph) = Graph::parse(text) {
        anyshape_fuzz::compile(&graph);
    }
});
