//! The loop IR's parser reads back every nest that the schedules write.

use std::collections::BTreeSet;

use anyshape::{Cpu, Precision, Target};
use anyshape_compiler::{Backend, Compiler, Processor, Settings};
use anyshape_loops::Nest;
use anyshape_tests::{parse, random};

#[test]
fn every_nest_survives_a_round_trip() {
    let block = || parse(include_str!("../../../examples/block.any"));
    let lowered =
        [Precision::F32, Precision::Bf16, Precision::Int8].map(|precision| (block(), precision));
    let random = (0..12).map(|seed| (random::Case::new(seed).graph(), Precision::F32));
    let mut words = BTreeSet::new();
    for (graph, precision) in lowered.into_iter().chain(random) {
        let mut settings = Settings::default();
        settings.precision.precision = precision;
        let compiler =
            Compiler { settings: &settings, linking: &Default::default(), observer: &|_: &str| {} };
        for processor in [Processor::Cpu(Cpu::V4Bf16), Processor::Gpu(Target::CudaSm90a)] {
            let optimized =
                compiler.optimize(graph.clone(), Default::default(), processor).unwrap();
            for nest in optimized.lower(processor, Backend::Llvm).unwrap().nests {
                let text = nest.to_string();
                let read: Nest = text.parse().unwrap_or_else(|error| panic!("{error}\n{text}"));
                assert_eq!(read.to_string(), text);
                let header = |nest: &Nest| {
                    (nest.buffers.clone(), nest.weights.clone(), nest.block(), nest.resident)
                };
                assert_eq!(header(&read), header(&nest));
                words.extend(text.split_whitespace().map(str::to_owned));
            }
        }
    }
    for word in
        ["tile", "prefetch", "fail", "copy", "barrier", "mma", "wgmma", "matrices", "shuffle"]
    {
        assert!(words.contains(word), "no nest had `{word}`");
    }
}
