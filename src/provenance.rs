//! What an artifact records of its origin: the version of anyshape, the hash of the source, and the options.

use std::collections::BTreeMap;

use crate::Options;

pub fn of(source: Option<blake3::Hash>, options: &Options) -> BTreeMap<String, String> {
    let source = source.map(|hash| ("source", hash.to_hex().to_string()));
    let others =
        [("version", env!("CARGO_PKG_VERSION").to_owned()), ("options", flags(options).join(" "))];
    source.into_iter().chain(others).map(|(key, value)| (key.to_owned(), value)).collect()
}

/// The options that change the program, as the command line spells them. A file is not named, so that the same
/// contents give the same artifact.
fn flags(Options { settings, import, .. }: &Options) -> Vec<String> {
    let (precision, shapes, mut all) = (&settings.precision, &settings.shapes, Vec::new());
    let mut add = |flag: &str, values: &mut dyn Iterator<Item = String>| {
        all.extend(values.map(|value| format!("--{flag} {value}").trim_end().to_owned()))
    };
    let when = |is_set: bool, value: &str| is_set.then(|| value.to_owned()).into_iter();
    let lower = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    let range = |[least, most]: [i64; 2]| {
        if least == most {
            least.to_string()
        } else if most == i64::MAX {
            format!("{least}..")
        } else {
            format!("{least}..{most}")
        }
    };
    let sizes = |sizes: &BTreeMap<String, usize>| {
        Vec::from_iter(sizes.iter().map(|(name, size)| format!("{name}={size}"))).join(",")
    };
    add(
        "shape",
        &mut import.shapes.iter().map(|(name, shape)| format!("{name}={}", shape.join(","))),
    );
    add("const", &mut import.constants.keys().map(|name| format!("{name}=FILE")));
    add("feed", &mut import.fed.iter().cloned());
    add("split-dim", &mut import.split_dims.iter().cloned());
    add("expose", &mut import.expose.iter().cloned());
    add("dim", &mut shapes.ranges.iter().map(|(name, ends)| format!("{name}={}", range(*ends))));
    add("specialize", &mut shapes.signatures.iter().map(sizes));
    add("specialize-for", &mut when(!shapes.samples.is_empty(), "DIR"));
    add("tuning", &mut when(!shapes.tuning.choices.is_empty(), "FILE"));
    add(
        "precision",
        &mut when(precision.precision != Default::default(), &lower(&precision.precision)),
    );
    add(
        "layer-precision",
        &mut precision.layers.iter().map(|(name, own)| format!("{name}={}", lower(own))),
    );
    add("weights", &mut precision.weights.iter().map(|weights| lower(weights)));
    add("keep-f32", &mut precision.kept.iter().cloned());
    add("calibration", &mut when(precision.calibration.is_some(), "FILE"));
    add("tf32", &mut when(settings.tf32, ""));
    add("bind", &mut settings.bindings.iter().map(|(output, input)| format!("{output}={input}")));
    add("skip-padding", &mut settings.skip_padding.iter().cloned());
    all
}
