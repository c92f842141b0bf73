//! The printer, verifier and interpreter of the loop IR.

use anyshape_core::DType;
use anyshape_core::scalar::Binary;
use anyshape_loops::{Builder, Matrix, Nest, Op, Role, Tile, Type};
use anyshape_targets::{Cpu, TileShape, Word};

/// Sums each row of a matrix that has `dim 0` columns, and fails if a sum is negative.
fn row_sums() -> Nest {
    let b = Builder::new(false);
    let (input, output) = (b.buffer(DType::I32, Role::Input), b.buffer(DType::I32, Role::Output));
    b.tasks(|row| {
        let sums = b.var(b.constant(0i32).splat(2));
        b.range(0, (b.dim(0) + 1) / 2, |step| {
            let mask = b.iota(DType::I64, 2).lt(b.dim(0) - step * 2);
            b.set(sums, b.get(sums) + b.load(input, row * b.dim(0) + step * 2, 2, Some(mask)));
        });
        let sum = b.get(sums).across_lanes(|x, y| x + y).lane(0);
        b.branch(sum.lt(0), || b.fail(7, row), || b.store(output, row, sum, None));
    });
    b.finish()
}

#[test]
fn prints() {
    let expected = "\
nest(in0: i32, out1: i32) {
  v0 = dim 0
  v1 = add v0, 1
  v2 = div v1, 2
  v3: i64x2 = iota
  for v4 in tasks {
    var0 = i32x2(0)
    v5 = mul v4, v0
    for v6 in 0..v2 {
      v7 = mul v6, 2
      v8 = sub v0, v7
      v9: i64x2 = splat v8
      v10: boolx2 = lt v3, v9
      v11: i32x2 = var0
      v12 = add v5, v7
      v13: i32x2 = in0[v12] if v10
      v14: i32x2 = add v11, v13
      var0 = v14
    }
    v15: i32x2 = var0
    v16: i32x2 = butterfly v15, 1
    v17: i32x2 = add v15, v16
    v18: i32 = extract v17, 0
    v19: bool = lt v18, i32(0)
    if v19 {
      fail 7, v4
    } else {
      out1[v4] = v18
    }
  }
}
";
    assert_eq!(row_sums().to_string(), expected);
}

#[test]
fn reads_what_it_prints() {
    let text = row_sums().to_string();
    let nest: Nest = text.parse().unwrap();
    assert_eq!(nest.to_string(), text);
    let (mut input, mut output) = ([1, 2, 3, 4, 5, 6], [0i32; 2]);
    let buffers = &mut [&mut input[..], &mut output].map(bytemuck::cast_slice_mut);
    assert_eq!((nest.interpret(Cpu::V2, buffers, &[3], 0..2), output), (Ok(None), [6, 15]));
}

#[test]
fn damaged_text_is_an_error_that_names_its_line() {
    let text = row_sums().to_string();
    let error = |from, to| text.replace(from, to).parse::<Nest>().unwrap_err();
    assert_eq!(
        error("div v1", "div v9"),
        "line 4: expected a value that is defined above, found `v9`"
    );
    assert_eq!(error("iota", "range"), "line 5: there is no operation `range`");
    assert!(error("v9: i64x2", "v9: i32x2").contains("v9"));
    for at in 0..text.len() - 1 {
        assert!(text[..at].parse::<Nest>().is_err(), "{}", &text[..at]);
        // Losing one character may leave a valid nest, but must not panic.
        let _ = [&text[..at], &text[at + 1..]].concat().parse::<Nest>();
    }
}

#[test]
fn interprets() {
    let run = |mut input: [i32; 6], tasks| {
        let mut output = [0i32; 2];
        let buffers = &mut [&mut input[..], &mut output].map(bytemuck::cast_slice_mut);
        (row_sums().interpret(Cpu::V2, buffers, &[3], tasks), output)
    };
    assert_eq!(run([1, 2, 3, 4, 5, 6], 0..2), (Ok(None), [6, 15]));
    assert_eq!(run([1, 2, 3, 4, 5, 6], 1..2), (Ok(None), [0, 15]));
    assert_eq!(run([1, 2, 3, 4, 5, -60], 0..2), (Ok(Some((7, 1))), [6, 0]));
    let fault = "`v13: i32x2 = in0[v12] if v10`: offset 6 is outside the 6 elements of the buffer";
    assert_eq!(run([0; 6], 0..3).0, Err(fault.to_owned()));
}

#[test]
fn interprets_a_tile() {
    let b = Builder::new(false);
    let [a, weights, c] =
        [(Role::Input, 2), (Role::Input, 8), (Role::Output, 8)].map(|(role, n)| Matrix {
            buf: b.buffer(DType::F32, role),
            offset: b.index(0).id,
            stride: b.index(n).id,
        });
    b.tile(Tile {
        word: Word::F32,
        shape: TileShape { rows: 6, cols: 8 },
        rows: b.dim(0).id,
        depth: b.index(2).id,
        accumulate: b.constant(true).id,
        a,
        a_step: b.index(1).id,
        b: weights,
        b_panel: b.index(0).id,
        c,
        prefetch: None,
    });
    let nest = b.finish();
    let run = |cpu, rows| {
        let (mut a, mut c) = ([1.0, 10.0], [0.5f32; 8]);
        let mut weights: [f32; 16] = std::array::from_fn(|i| i as f32);
        let buffers = &mut [&mut a[..], &mut weights, &mut c].map(bytemuck::cast_slice_mut);
        nest.interpret(cpu, buffers, &[rows], 0..1).map(|_| c)
    };
    assert_eq!(run(Cpu::V2, 1), Ok([80.5, 91.5, 102.5, 113.5, 124.5, 135.5, 146.5, 157.5]));
    assert!(run(Cpu::V2, 0).unwrap_err().contains("0 rows"));
    assert!(run(Cpu::V2, 2).unwrap_err().contains("outside"));
    assert!(run(Cpu::V4, 1).unwrap_err().contains("no tile of this shape"));
}

#[test]
fn refuses_what_breaks_a_rule() {
    fn refused(why: &str, fill: impl FnOnce(&Builder)) {
        let b = Builder::new(true);
        fill(&b);
        let error = b.finish().verify_for(Cpu::V2).expect_err(why);
        assert!(error.contains(why), "{error}");
    }
    fn keep(b: &Builder, ty: Type, op: Op) {
        b.var(b.op(ty, op));
    }
    let float = Type::scalar(DType::F32);

    refused("held as its bits", |b| _ = b.buffer(DType::F16, Role::Input));
    refused("3 lanes", |b| _ = b.var(b.iota(DType::I32, 3)));
    refused("is f32, not i64", |b| _ = b.var(b.dim(0) + b.constant(1f32)));
    refused("is i64, not bool", |b| b.when(b.dim(0), || {}));
    refused("no lane 4", |b| _ = b.var(b.iota(DType::I32, 4).lane(4)));
    refused("the bits of i64", |b| keep(b, float, Op::Bitcast(b.dim(0).id)));
    refused("no fma", |b| _ = b.var(b.constant(1f32).fma(2.0, 3.0)));
    refused("max does not accept f32", |b| {
        let one = b.constant(1f32).id;
        keep(b, float, Op::Binary(Binary::Max, one, one));
    });
    refused("read only", |b| b.store(b.buffer(DType::I64, Role::Input), b.dim(0), b.dim(0), None));
    refused("holds i8", |b| b.store(b.buffer(DType::I8, Role::Output), b.dim(0), b.dim(0), None));
    refused("means success", |b| b.fail(0, b.dim(0)));
    refused("inside another block", |b| b.range(0, 2, |_| b.tasks(|_| {})));
    refused("two loops", |b| (0..2).for_each(|_| b.tasks(|_| {})));
    refused("not in scope", |b| {
        let mut escaped = b.dim(0);
        b.tasks(|task| escaped = task);
        b.fail(1, escaped);
    });
    refused("may not be set", |b| {
        let mut var = None;
        b.when(b.dim(0).lt(0), || var = Some(b.var(b.dim(0))));
        b.fail(1, b.get(var.unwrap()));
    });
}
