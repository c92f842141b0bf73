//! The text form of graphs: round trips, files as people write them, and errors.

use anyshape_core::{DType, Tensor};
use anyshape_graph::{Defined, Graph};
use anyshape_program::Attributes;

const EVERY_OP: &str = include_str!("every_op.any");
const BLOCK: &str = include_str!("../../../../examples/block.any");
const REFERENCE: &str = include_str!("../../../../docs/text-format.md");

fn parse(text: &str) -> Graph {
    Graph::parse(text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn printed(text: &str) -> String {
    parse(text).tidied().unwrap().text().to_string()
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values).unwrap()
}

#[test]
fn printed_graphs_read_back_the_same() {
    for text in [EVERY_OP, BLOCK] {
        let first = printed(text);
        assert_eq!(parse(&first).text().to_string(), first);
    }
}

#[test]
fn names_and_extreme_values_survive() {
    let graph = parse(&printed(EVERY_OP));
    assert_eq!(graph.inputs()[0].0.name, "a \"mask\"\n\u{1}é");
    let table = [1.0, -0.0, 1e-40, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, 0.1];
    let output = |position: usize| graph.as_tensor(graph.outputs()[position].1).unwrap();
    assert_eq!(output(0), floats(&[2, 4], &table));
    assert_eq!(output(2), Tensor::new(&[2], &[0.1, 5e-324]).unwrap());
    assert_eq!(output(4), Tensor::new(&[2], &[u64::MAX, 0]).unwrap());
}

#[test]
fn layout_does_not_matter() {
    let variants = [
        format!("\u{feff}{}", BLOCK.replace('\n', "\r\n")),
        BLOCK.replace('\n', "\r"),
        BLOCK.replace(' ', "\t"),
        BLOCK.replace(' ', "\u{a0}"),
        BLOCK.replace(" = ", "=").replace(", ", ",").trim_end().to_owned(),
        format!("# A title\n\n{}", BLOCK.replace('\n', "  # \"why\" (not\n\n")),
        BLOCK.replace("64]", "\n  64,\n]"),
    ];
    let expected = printed(BLOCK);
    variants.iter().for_each(|text| assert!(printed(text) == expected, "{text}"));
}

#[test]
fn the_examples_in_the_reference_run() {
    let examples: Vec<Graph> = REFERENCE.split("```").skip(1).step_by(2).map(parse).collect();
    let y = examples[0].interpret(&[floats(&[1, 1, 8], &[0.0; 8])]).unwrap();
    assert_eq!(y, [floats(&[1, 1, 4], &[0.25; 4])]);
    let doubled = |times: i64| {
        let inputs = [floats(&[3], &[1.0, 2.0, 3.0]), Tensor::scalar(times.into())];
        examples[1].interpret(&inputs).unwrap()
    };
    assert_eq!(doubled(0), [floats(&[3], &[1.0, 2.0, 3.0])]);
    assert_eq!(doubled(2), [floats(&[4], &[1.0, 2.0, 3.0, 1.0])]);
}

#[test]
fn the_example_block_treats_positions_alike() {
    let block = parse(BLOCK);
    let run = |rows: &[usize]| {
        let element = |at: usize| ((rows[at / 64] * 64 + at % 64) as f32).sin().into();
        let x = Tensor::from_fn(DType::F32, &[1, rows.len(), 64], element).unwrap();
        block.interpret(&[x]).unwrap()[0].as_slice::<f32>().unwrap().to_vec()
    };
    let (forward, mut rotated) = (run(&[0, 1, 2]), run(&[1, 2, 0]));
    rotated.rotate_right(64);
    assert!(forward.iter().zip(&rotated).all(|(a, b)| (a - b).abs() < 1e-5));
    assert!(forward.iter().zip(run(&[0])).any(|(a, b)| (a - b).abs() > 0.01));
    assert!(run(&[]).is_empty());
}

#[test]
fn random_constants_follow_splitmix64() {
    // The generator's first outputs from seed 0 begin with these 24 bits.
    let expected = [0xe220a8, 0x6e789e, 0x06c45d].map(|z| 1.0 + 4.0 * (z as f32 / 8388608.0 - 1.0));
    let graph = parse("anyshape 1\n%w: f32[3] = random seed 0 scale 4 offset 1\noutput w = %w");
    assert_eq!(graph.interpret(&[]).unwrap(), [floats(&[3], &expected)]);
}

#[test]
fn the_limit_on_parts_is_for_each_size_and_not_their_product() {
    let size = |axis| (0..8).map(|n| format!("s{axis}_{n}")).collect::<Vec<_>>();
    let declared: String = (0..4)
        .map(|axis| format!("%x{axis}: f32[{}] = input x{axis}\n", size(axis).join(", ")))
        .collect();
    let shape = [0, 1, 2, 3].map(|axis| size(axis).join(" + ")).join(", ");
    let text = format!("anyshape 1\n{declared}%y: f32[{shape}] = fill 0\noutput y = %y\n");
    assert_eq!(Graph::parse(&text).unwrap().outputs().len(), 1);
}

#[test]
fn errors_say_where_and_what() {
    let cases = [
        ("%y = frob %x", 6, "there is no operator `frob`"),
        ("%y = neg %z", 10, "`%z` is not defined above"),
        ("%x = neg %x", 1, "`%x` is defined twice"),
        ("%y: f32[n] = input x", 20, "the name `x` is used twice"),
        ("%y: f32[n, 5] = neg %x", 5, "`neg` gives f32[n, 4], not f32[n, 5]"),
        ("%y = reshape %x", 6, "`reshape` needs a type"),
        ("%y: f32[m] = reshape %x", 9, "`m` is not a size"),
        ("%y: f32[2*m] = input y", 11, "`m` is not a size"),
        ("%y: f32[-1] = input y", 5, "cannot be negative"),
        ("%y: f32[n/0] = fill 1", 9, "divides by zero"),
        ("%y: float[n] = fill 1", 5, "expected an element type"),
        ("%y: f32[64] = constant ...", 24, "were left out"),
        ("%y: f32[3] = constant [1, 2]", 23, "expected 3 elements, found 2"),
        ("%y: u8[1] = constant [256]", 23, "fits in u8"),
        ("%y: f16[] = fill 1e5", 18, "fits in f16"),
        ("%y: f32[] = fill 0,5", 19, "expected the end of the line"),
        ("%y: f32[1000000, 1000000] = random seed 1 scale 1", 36, "at most"),
        ("%y = transpose %x axes [0, 0]", 6, "cannot put the axes in the order"),
        ("%y: f32[n] = compute %x as $0[i0, i1]", 35, "`i1` is not a size or index"),
        ("%y = result %x 0", 13, "not an `if`, a `loop` or a `native`"),
        ("%y = bind %x as n", 17, "a new name"),
        ("require n < 0", 1, "never holds"),
        ("output \"y = %x", 8, "not closed"),
        ("output “y” = %x", 8, "unexpected '“'"),
        ("output zoë = %x", 10, "goes in double quotes"),
        ("%y = neg %x", 12, "needs a line such as `output"),
    ];
    for (line, column, message) in cases {
        let text = format!("anyshape 1\r\n%x: f32[n, 4] = input x\r\n{line}");
        let error = Graph::parse(&text).err().unwrap_or_else(|| panic!("accepted: {line}"));
        assert!(error.message.contains(message), "{line}: {error}");
        assert_eq!((error.line, error.column), (3, column), "{line}: {error}");
    }
    let error = |text| Graph::parse(text).err().unwrap().to_string();
    assert_eq!(error(""), "line 1, column 1: expected `anyshape 1`, found the end of the file");
    let clash = "anyshape 1\n%x: f32[a, b, c] = input x\nrequire a != 0\n\
        require 64*a*((b*c)/64) == a*b*c\nrequire b != 0\nrequire a == 3\nrequire c == 2\nrequire b == 3";
    assert!(error(clash).contains("what earlier nodes need"), "{}", error(clash));
    assert!(error("anyshape 3\n").contains("expected version 1"));
}

#[test]
fn deep_nesting_is_an_error() {
    let starts = [
        ("require ", "("),
        ("require ", "-"),
        ("require ", "{"),
        ("require ", "min(n, "),
        ("require n", "/(n + 1)"),
        ("%y: f32[] = compute as ", "neg("),
        ("", "%y = if when n > 1 {\n"),
    ];
    for (start, level) in starts {
        let text = format!("anyshape 1\n%x: f32[n] = input x\n{start}{}", level.repeat(10_000));
        let error = Graph::parse(&text).err().unwrap();
        assert!(error.message.contains("nested over"), "{level}: {error}");
    }
}

/// Copies of `text`, each with one slip of the hand.
fn damaged(text: &str) -> impl Iterator<Item = String> {
    let mut rng = fastrand::Rng::with_seed(1);
    let words: Vec<&str> = text.split_inclusive([' ', '\n', '[', '(', ',', ']', ')']).collect();
    (0..3000).map(move |_| {
        let (mut damaged, at) = (words.clone(), rng.usize(..words.len()));
        match rng.u8(..4) {
            0 => damaged.truncate(at),
            1 => damaged[at] = "",
            _ => damaged[at] = words[rng.usize(..words.len())],
        }
        damaged.concat()
    })
}

/// Whatever a slip leaves is refused, or is a graph that can be printed and read.
#[test]
fn damaged_files_are_refused_or_valid() {
    let mut accepted = 0;
    for graph in damaged(EVERY_OP).flat_map(|text| Graph::parse(&text)) {
        assert_eq!(parse(&graph.text().to_string()).outputs().len(), graph.outputs().len());
        accepted += 1;
    }
    assert!((10..1500).contains(&accepted), "{accepted} were accepted");
}

/// Its names are those of the model below, and mean other things.
const OPERATOR: &str = r#"anyshape 1
operator "test.Op" {
  %x: T[..., b] = input x
  %v: T[n] = input v
  %gains: T[k] = attribute gains default [10, 20]
  %sums = reduce %x with add axes [-1]
  %y: T[..., 2] = compute %sums, %v, %gains as add($0[..., 0], mul($1[mod(b, n)], $2[i0]))
  %choice = if %v, %v when b > 2 {
    %a: T[n] = input a
    output y = %a
  } else {
    %a: T[n] = input a
    %twice = concat %a, %a axis -1
    output y = %twice
  }
  %z = result %choice 0
  %call = native %z operator "test.Other" signature "T[ n ] -> T[ 2*c ], i64[ c ]" with (mode = "fast")
  %unused = result %call 0
  output y = %y
  output z = %z
}
"#;

/// A model that is one use of the first operator in `text`.
fn using(text: &str) -> Option<Graph> {
    let model = parse("anyshape 1\n%x: f32[b, n] = input x\n%v: f32[k] = input v\noutput v = %v");
    let (mut graph, operator) = (model.empty_like(), Defined::parse_all(text).ok()?.remove(0));
    let args: Vec<_> = graph.inputs().iter().map(|(_, id)| *id).collect();
    let outputs = operator.add_to(&mut graph, &args, &Attributes::new()).ok()?;
    Some(graph.with_outputs(outputs))
}

#[test]
fn an_operator_has_names_of_its_own_and_guards_its_divisions() {
    let graph = using(OPERATOR).unwrap();
    let native = |_: &_, _: anyshape_program::NativeCall<'_>| {
        Ok(vec![floats(&[2], &[0.0; 2]), Tensor::new(&[1], &[0i64]).unwrap()])
    };
    let call = |v: &[f32]| {
        graph.interpret_with(&[floats(&[1, 2], &[1.0, 2.0]), floats(&[v.len()], v)], &native)
    };
    let expected = [floats(&[1, 2], &[73.0, 143.0]), floats(&[6], &[5.0, 6.0, 7.0].repeat(2))];
    assert_eq!(call(&[5.0, 6.0, 7.0]).unwrap(), expected);
    assert!(call(&[]).unwrap_err().to_string().contains("`v` axis 0 is 0"));
}

#[test]
fn damaged_operators_are_refused_or_valid() {
    let accepted = damaged(OPERATOR)
        .flat_map(|text| using(&text))
        .map(|graph| graph.verify().unwrap())
        .count();
    assert!((10..1500).contains(&accepted), "{accepted} were accepted");
}
