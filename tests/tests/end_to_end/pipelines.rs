//! Layers that run depth first give the bits of layers that run in turn, in less memory.

use std::fmt::Write;
use std::fs;

use anyshape::{Backend, Options};
use anyshape_tests::{call, compile, inputs, parse, sweep_size};
use fastrand::Rng;
use tempfile::TempDir;

use crate::cli::printed;

/// The text of a chain of layers on `f32[batch, 8, h, w]`, and what its last value is like.
struct Chain {
    text: String,
    /// The number of the last value.
    last: usize,
    channels: usize,
    sizes: [String; 2],
}

impl Chain {
    fn new() -> Self {
        let text = "%v0: f32[batch, 8, h, w] = input x\n".into();
        Self { text, last: 0, channels: 8, sizes: ["h", "w"].map(Into::into) }
    }

    /// Appends a value of the current shape.
    fn push(&mut self, definition: &str) {
        self.last += 1;
        let Self { text, last, channels, sizes: [h, w] } = self;
        writeln!(text, "%v{last}: f32[batch, {channels}, {h}, {w}] = {definition}").unwrap();
    }

    /// With no `filters`, it is depthwise.
    fn convolve(&mut self, filters: Option<usize>, [kernel, stride, dilation]: [usize; 3]) {
        let (last, pad) = (self.last, kernel / 2 * dilation);
        let (depth, groups) =
            if filters.is_some() { (self.channels, 1) } else { (1, self.channels) };
        self.channels = filters.unwrap_or(self.channels);
        self.sizes = self.sizes.clone().map(|size| format!("({size} + {stride} - 1)/{stride}"));
        let shape = [self.channels, depth, kernel, kernel];
        writeln!(self.text, "%w{last}: f32{shape:?} = random seed {last} scale 0.2").unwrap();
        self.push(&format!(
            "conv %v{last}, %w{last} strides {:?} dilations {:?} before {:?} groups {groups}",
            [stride; 2], [dilation; 2], [pad; 2]
        ));
        self.push(&format!("abs %v{}", self.last));
    }

    fn inverted_residual(&mut self, expanded: usize) {
        let (start, channels) = (self.last, self.channels);
        self.convolve(Some(expanded), [1, 1, 1]);
        self.convolve(None, [3, 1, 1]);
        self.convolve(Some(channels), [1, 1, 1]);
        self.push(&format!("add %v{start}, %v{}", self.last));
    }

    fn add_any(&mut self, random: &mut Rng) {
        let window =
            [[1, 3, 3, 5][random.usize(..4)], 1 + random.usize(..4) / 3, 1 + random.usize(..4) / 3];
        let last = self.last;
        match random.u8(..7) {
            0 => self.convolve(None, window),
            1 => self.inverted_residual(40),
            2 => self.push(&format!(
                "compute %v{last} as reduce(max, i4 < 3: if(i2 + i4 >= 2, $0[i0, i1, i2 + i4 - 2, i3], f32(0)))"
            )),
            // No window fits this, so a band needs its whole image.
            3 => self.push(&format!("compute %v{last} as $0[i0, i1, {} - 1 - i2, i3]", self.sizes[0])),
            _ => self.convolve(Some([3, 16, 24, 80][random.usize(..4)]), window),
        }
    }

    fn finish(self) -> String {
        format!("{}output y = %v{}\n", self.text, self.last)
    }
}

#[test]
fn the_smallest_bands_give_the_same_bits() {
    let folder = TempDir::new().unwrap();
    for seed in 0..sweep_size(25, 1000) {
        let (mut random, mut chain) = (Rng::with_seed(seed as u64), Chain::new());
        (0..random.usize(2..6)).for_each(|_| chain.add_any(&mut random));
        let text = chain.finish();
        fs::write(folder.path().join("m.any"), format!("anyshape 1\n{text}")).unwrap();
        let at = format!(
            "batch={},h={},w={}",
            random.usize(1..4),
            random.usize(1..70),
            random.usize(1..70)
        );
        let [apart, piped] = ["none", "all"].map(|mode| {
            let flags = format!("--backend cranelift --no-cache --threads {}", 1 + seed % 3);
            printed(
                folder.path(),
                &format!("ANYSHAPE_PIPELINES={mode} run m.any --at {at} --outputs {mode} {flags}"),
            );
            fs::read(folder.path().join(mode).join("output_0.pb")).unwrap()
        });
        assert!(apart == piped, "seed {seed} at {at}\n{text}");
    }
}

#[test]
fn a_large_intermediate_value_is_never_whole() {
    let mut chain = Chain::new();
    chain.inverted_residual(128);
    let feed_forward =
        "%x: f32[batch, h, w, 8] = input x\n %up: f32[8, 128] = random seed 1 scale 1
        %down: f32[128, 8] = random seed 2 scale 1\n %wide = matmul %x, %up\n %active = abs %wide
        %y = matmul %active, %down\n output y = %y";
    for text in [&chain.finish(), feed_forward] {
        let graph = parse(text);
        let model = compile(&graph, &Options::new().backend(Backend::Cranelift).threads(2));
        call(&model, &inputs(&graph, &[1, 500, 200])).unwrap();
        let (taken, whole) = (model.stats().workspace_bytes, 500 * 200 * 128 * 4);
        assert!(taken < whole / 3, "{taken} bytes for {text}");
    }
}
