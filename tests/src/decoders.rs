//! A small causal decoder in each of the ways in which exporters keep its cache.
//!
//! Each takes `x: f32[batch, seq, 8]`, has two heads of four, and gives `y` of the same shape.

use anyshape::DType::{F32, I32, I64};
use anyshape::{Options, Tensor};
use anyshape_onnx::write::Writer;

use crate::seeded;

/// The floats of a token.
pub const WIDTH: usize = 8;

/// A query of the sliding decoder sees this many keys.
pub const WINDOW: usize = 5;

/// How the cache is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Export {
    /// Plain concatenations, with a mask, and with positions that count from the cache's length.
    Concat,
    /// The same with a mask that a Gather reads, so that no guard ties its length to the cache's.
    Gathered,
    /// Keys and values in one tensor, as in GPT-2.
    Stacked,
    /// A cache of f16 in a model of f32.
    Cast,
    /// A cache that keeps only its last positions.
    Window,
    /// Two decoders under an If, of which the first also computes an encoder's keys.
    Merged,
    /// ONNX's Attention operator.
    Attention,
    /// GroupQueryAttention, with rotary positions.
    Grouped,
}

use Export::*;

/// Projects `%x` to `%q`, `%k` and `%v`. With `first`, each token is told its position.
fn projections(first: Option<&str>) -> String {
    let position =
        first.map_or("f32(0)".into(), |first| format!("sin(cast(dim({first} + i1 + i2), f32))"));
    let project = |(seed, name)| {
        format!(
            "%w{name}: f32[8, 8] = random seed {seed} scale 0.5\n %j{name} = matmul %placed, %w{name}
             %r{name}: f32[batch, seq, 2, 4] = reshape %j{name}\n %{name} = transpose %r{name} axes [0, 2, 1, 3]\n"
        )
    };
    let all = (1..).zip(["q", "k", "v"]).map(project).collect::<String>();
    format!("%placed: f32[batch, seq, 8] = compute %x as add($0[i0, i1, i2], {position})\n{all}")
}

/// Attends from `%q` to `%keys` and `%values`, where `bias` is a node's definition, and gives `%y`.
fn attend(bias: &str) -> String {
    format!(
        "%turned = transpose %keys axes [0, 1, 3, 2]\n %scores = matmul %q, %turned\n %bias: {bias}
         %masked = add %scores, %bias\n %weights = softmax %masked\n %mixed = matmul %weights, %values
         %back = transpose %mixed axes [0, 2, 1, 3]\n %joined: f32[batch, seq, 8] = reshape %back
         %wo: f32[8, 8] = random seed 4 scale 0.5\n %out = matmul %joined, %wo\n %y = add %out, %x\n"
    )
}

fn causal(past: &str) -> String {
    format!("f32[seq, {past} + seq] = compute as if(i1 <= {past} + i0, f32(0), f32(-inf))")
}

impl Export {
    /// Every kind.
    pub const ALL: [Self; 8] =
        [Concat, Gathered, Stacked, Cast, Window, Merged, Attention, Grouped];

    /// The contents of its file.
    pub fn file(self) -> Vec<u8> {
        let x = "%x: f32[batch, seq, 8] = input x\n";
        let pasts = |dtype| {
            format!(
                "%pk: {dtype}[batch, 2, past, 4] = input past_k\n %pv: {dtype}[batch, 2, past, 4] = input past_v\n"
            )
        };
        let join = "%keys = concat %pk, %k axis 2\n %values = concat %pv, %v axis 2\n";
        let presents = "output y = %y\n output present_k = %keys\n output present_v = %values";
        let (placed, plain, usual) =
            (projections(Some("past")), pasts("f32"), attend(&causal("past")));
        let text = match self {
            Concat | Gathered => {
                let mask = if self == Concat {
                    "%mask: i64[batch, total] = input mask\n require total >= past + seq"
                } else {
                    "%given: i64[batch, total] = input mask\n %at: i64[past + seq] = compute as dim(i0)
                     %mask = gather %given, %at axis 1"
                };
                let bias = "f32[batch, 1, seq, past + seq] = compute %mask as if(i3 <= past + i2, \
                            mul(sub(cast($0[i0, i3], f32), f32(1)), f32(1e35)), f32(-inf))";
                format!("{x}{plain}{mask}\n{placed}{join}{}{presents}", attend(bias))
            }
            Stacked => {
                let part = |(n, name)| {
                    format!(
                        "%s{name}: f32[1, batch, 2, past, 4] = slice %both starts [{n}, 0, 0, 0, 0] steps [1, 1, 1, 1, 1]\n %p{name}: f32[batch, 2, past, 4] = reshape %s{name}\n"
                    )
                };
                format!(
                    "{x} %both: f32[2, batch, 2, past, 4] = input past_both\n{}{placed}{join}{usual}
                     %uk: f32[1, batch, 2, past + seq, 4] = reshape %keys\n %uv: f32[1, batch, 2, past + seq, 4] = reshape %values
                     %stack = concat %uk, %uv axis 0\n output y = %y\n output present_both = %stack",
                    (0..).zip(["k", "v"]).map(part).collect::<String>()
                )
            }
            Cast => {
                let cache = |(n, all)| {
                    format!(
                        "%h{n}: f16[batch, 2, seq, 4] = cast %{n}\n %n{n}: f32[batch, 2, seq, 4] = cast %h{n}
                         %o{n}: f32[batch, 2, past, 4] = cast %p{n}\n %{all} = concat %o{n}, %n{n} axis 2
                         %c{n}: f16[batch, 2, past + seq, 4] = cast %{all}\n"
                    )
                };
                let caches = [("k", "keys"), ("v", "values")].map(cache).concat();
                format!(
                    "{x}{}{placed}{caches}{usual} output y = %y\n output present_k = %ck\n output present_v = %cv",
                    pasts("f16")
                )
            }
            Window => {
                let bias = format!(
                    "f32[seq, past + seq] = compute as if(i1 <= past + i0 and i1 > past + i0 - {WINDOW}, f32(0), f32(-inf))"
                );
                let last = |name| {
                    format!(
                        "%last_{name}: f32[batch, 2, min(past + seq, {WINDOW}), 4] = slice %{name} starts [0, 0, max(past + seq - {WINDOW}, 0), 0] steps [1, 1, 1, 1]\n"
                    )
                };
                let (body, lasts) = (
                    projections(None) + join + &attend(&bias),
                    ["keys", "values"].map(last).concat(),
                );
                format!(
                    "{x}{plain}{body}{lasts}{}",
                    presents.replace("%keys", "%last_keys").replace("%values", "%last_values")
                )
            }
            Merged => {
                let cross = "%far = transpose %ek axes [0, 2, 1]\n %near = matmul %y, %far\n %share = softmax %near\n %z = matmul %share, %ek\n %sum = add %y, %z\n";
                let outputs = "output y = %sum\n output k = %keys\n output v = %values\n";
                let first = format!(
                    "{}%keys = max %k, %k\n %values = max %v, %v\n{}",
                    projections(Some("0")),
                    attend(&causal("0"))
                );
                format!(
                    "%source: f32[batch, source, 8] = input source\n {x}{plain} %pe: f32[batch, held, 8] = input past_e
                     %flag: i64[] = input use_cache\n %bound = bind %flag as cached
                     %choice = if %x, %pk, %pv, %pe, %x, %source when cached != 0 {{
                     {x}{plain} %ek: f32[batch, held, 8] = input e\n require past + seq <= 10000\n{placed}{join}{usual}{cross}
                     %none: f32[0, 1, 8] = fill 0\n{outputs} output e = %none
                     }} else {{
                     {x} %source: f32[batch, source, 8] = input source\n %ek = sin %source\n{first}{cross}{outputs} output e = %ek
                     }}
                     %y = result %choice 0\n %keys = result %choice 1\n %values = result %choice 2\n %e = result %choice 3
                     {presents}\n output present_e = %e"
                )
            }
            Attention | Grouped => return self.onnx(),
        };
        format!("anyshape 1\n{text}\n").into_bytes()
    }

    fn onnx(self) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut writer = Writer::new(23).opset("com.microsoft", 1).input("x", F32, "batch, seq, 8");
        for name in ["q", "k", "v"] {
            let weights = format!("w{name}");
            writer = writer.constant(&weights, &seeded(F32, &[8, 8], &mut random)).op(
                "MatMul",
                &format!("x, {weights}"),
                name,
            );
        }
        let writer = writer.input("past_k", F32, "batch, 2, past, 4").input(
            "past_v",
            F32,
            "batch, 2, past, 4",
        );
        let (outputs, scale) = ("y, present_k, present_v", ("scale", 0.1.into()));
        let writer = if self == Attention {
            let options = [
                ("q_num_heads", 2.into()),
                ("kv_num_heads", 2.into()),
                ("is_causal", 1.into()),
                scale,
            ];
            writer.node("Attention", "q, k, v, , past_k, past_v", outputs, &options)
        } else {
            let tables = ["cos", "sin"].map(|_| seeded(F32, &[1000, 2], &mut random));
            let options = [
                ("num_heads", 2.into()),
                ("kv_num_heads", 2.into()),
                ("do_rotary", 1.into()),
                scale,
            ];
            writer
                .input("mask", I64, "batch, total")
                .constant("cos", &tables[0])
                .constant("sin", &tables[1])
                .ints("one", &[1])
                .op("ReduceSum", "mask, one", "count")
                .op("Sub", "count, one", "last")
                .node("Cast", "last", "lasts", &[("to", I32.into())])
                .node("Shape", "mask", "size", &[("start", 1.into())])
                .node("Cast", "size", "length", &[("to", I32.into())])
                .node(
                    "com.microsoft.GroupQueryAttention",
                    "q, k, v, past_k, past_v, lasts, length, cos, sin",
                    outputs,
                    &options,
                )
        };
        writer.output(outputs).bytes()
    }

    /// Compiles it with its caches bound.
    pub fn load(self, options: &Options) -> anyshape::Model {
        let model = options.clone().bind("present_*", "past_*").load_bytes(&self.file());
        model.unwrap_or_else(|error| panic!("{self:?}: {error}"))
    }

    /// The inputs for rows that hold this many positions each, and get the tokens `x`.
    pub fn inputs(
        self,
        lengths: &[usize],
        x: &[f32],
        is_first: bool,
    ) -> Vec<(&'static str, Tensor)> {
        let (batch, longest) = (lengths.len(), lengths.iter().copied().max().unwrap_or(0));
        let seq = x.len() / batch / WIDTH;
        let mut inputs = vec![("x", Tensor::new(&[batch, seq, WIDTH], x).unwrap())];
        if matches!(self, Concat | Gathered | Grouped) {
            let row = |&length: &usize| {
                (0..longest + seq).map(move |at| i64::from(at + length >= longest))
            };
            inputs.push((
                "mask",
                Tensor::new(&[batch, longest + seq], &Vec::from_iter(lengths.iter().flat_map(row)))
                    .unwrap(),
            ));
        } else if self == Merged {
            // A later call must not read it, since the encoder's keys are computed once.
            let source =
                Vec::from_iter((0..3 * WIDTH).map(|n| if is_first { n as f32 } else { f32::NAN }));
            inputs
                .push(("source", Tensor::new(&[batch, 3, WIDTH], &source.repeat(batch)).unwrap()));
            inputs.push(("use_cache", Tensor::new(&[], &[i64::from(!is_first)]).unwrap()));
        }
        inputs
    }
}
