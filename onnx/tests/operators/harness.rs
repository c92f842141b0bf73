//! Runs models, and writes and compares tensors as text.
//!
//! `"f32[2, 2] 1 2 3 nan"` is a tensor. With no values, its elements count up from 0.

use std::cell::RefCell;
use std::collections::HashMap;

use anyshape::Backend;
use anyshape_core::{DType, Scalar, Tensor};
use anyshape_graph::Graph;
use anyshape_onnx::write::{Attribute, Writer};
use anyshape_onnx::{Error, OnnxFile, Options};

/// Takes the inputs that the options do not fix.
type Runner = Box<dyn Fn(&[Tensor]) -> Outcome>;
type Runners = Vec<(&'static str, Runner)>;
type Outcome = Result<Vec<Tensor>, String>;

/// The ways in which a graph is run. It reaches the compiler as text, which tests that form too.
fn runners(graph: Graph, compile: bool) -> Runners {
    graph.verify().expect("an imported graph is valid");
    let compiled = |backend| -> Runner {
        let options = anyshape::Options::new().backend(backend).threads(1);
        let model = options.load_bytes(graph.text().to_string().as_bytes());
        Box::new(move |inputs| {
            let model = model.as_ref().map_err(|error| error.to_string())?;
            let named = model.inputs().iter().map(|port| port.name()).zip(inputs.iter().cloned());
            let outputs = model.run(named).map_err(|error| error.to_string())?;
            Ok(outputs.into_iter().map(|(_, tensor)| tensor).collect())
        })
    };
    let backends = [("cranelift", Backend::Cranelift), ("llvm", Backend::Llvm)];
    let backends = backends.into_iter().filter(|_| compile);
    let mut all: Runners = backends.map(|(name, backend)| (name, compiled(backend))).collect();
    let interpreter = move |inputs: &[Tensor]| graph.interpret(inputs).map_err(|e| e.to_string());
    all.insert(0, ("interpreter", Box::new(interpreter)));
    all
}

pub fn tensor(text: &str) -> Tensor {
    let (dtype, rest) = text.split_once('[').expect("a type");
    let (shape, values) = rest.split_once(']').expect("a shape");
    let dtype = DType::from_name(dtype).expect("a known type");
    let sizes = shape.split(',').map(str::trim).filter(|size| !size.is_empty());
    let shape: Vec<usize> = sizes.map(|size| size.parse().expect("a size")).collect();
    let values: Vec<&str> = values.split_whitespace().collect();
    assert!(
        values.is_empty() || values.len() == shape.iter().product::<usize>(),
        "{text} is not full"
    );
    let element = |position: usize| match values.get(position) {
        None => Scalar::int(dtype, position as i128),
        Some(word) if dtype.is_float() => Scalar::float(dtype, word.parse().expect("a number")),
        Some(word) => Scalar::int(dtype, word.parse().expect("an integer")),
    };
    Tensor::from_fn(dtype, &shape, element).expect("a small tensor")
}

/// The text of a tensor with these values.
pub fn text<T: ToString>(
    dtype: &str,
    shape: &[usize],
    values: impl IntoIterator<Item = T>,
) -> String {
    let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
    assert_eq!(values.len(), shape.iter().product::<usize>());
    format!("{dtype}{shape:?} {}", values.join(" "))
}

/// The text of an `i64` vector.
pub fn ints(values: &[i64]) -> String {
    text("i64", &[values.len()], values)
}

#[track_caller]
fn assert_close(got: &[Tensor], want: &[&str], context: &str) {
    assert_eq!(got.len(), want.len(), "{context}: the number of outputs");
    for (got, text) in got.iter().zip(want) {
        let want = tensor(text);
        let tolerance = match want.dtype() {
            DType::F16 => 2e-3,
            DType::BF16 => 2e-2,
            _ => 1e-4,
        };
        let close = |(a, b): (Scalar, Scalar)| {
            let (x, y) = (a.to_f64(), b.to_f64());
            let near =
                y.is_finite() && (x - y).abs() <= tolerance * if y == 0.0 { 1e-2 } else { y.abs() };
            a == b || b.dtype().is_float() && (near || x.is_nan() && y.is_nan())
        };
        let alike = (got.dtype(), got.shape()) == (want.dtype(), want.shape());
        let values: Vec<String> = got.scalars().map(|value| value.to_string()).collect();
        assert!(
            alike && got.scalars().zip(want.scalars()).all(close),
            "{context}\n  gave {}{:?} {}\n  want {text}",
            got.dtype(),
            got.shape(),
            values.join(" "),
        );
    }
}

/// A model with its options.
pub struct Program {
    model: OnnxFile,
    pub options: Options,
    compile: bool,
    runners: RefCell<HashMap<Options, Result<Runners, Error>>>,
}

impl Program {
    pub fn new(writer: Writer) -> Self {
        let model = OnnxFile::from_bytes(&writer.bytes()).unwrap();
        Self { model, options: Options::default(), compile: true, runners: RefCell::default() }
    }

    /// Whether to run on the back ends too. A test of hundreds of models compiles only some.
    pub fn compiled(self, compile: bool) -> Self {
        Self { compile, ..self }
    }

    pub fn import(&self) -> Result<Graph, Error> {
        self.model.import(&self.options)
    }

    /// The type of each output, such as `f32[batch, 3]`.
    pub fn output_types(&self) -> Vec<String> {
        let graph = self.import().unwrap();
        graph.outputs().iter().map(|&(_, x)| graph.names().show(&graph.ty(x)).to_string()).collect()
    }

    pub fn guards(&self) -> Vec<String> {
        let graph = self.import().unwrap();
        graph.guards().iter().map(|guard| graph.names().show(&guard.cond).to_string()).collect()
    }

    /// Like the JIT, it fixes the inputs that decide a rank or axes.
    fn run(&self, inputs: &[&str]) -> Vec<(&'static str, Outcome)> {
        let mut options = self.options.clone();
        let names = self.model.inputs().into_iter().map(|input| input.name);
        let names = names.filter(|name| !self.options.constants.contains_key(name));
        let mut fed: Vec<(String, Tensor)> = names.zip(inputs.iter().map(|x| tensor(x))).collect();
        let mut known = self.runners.borrow_mut();
        loop {
            match known.entry(options.clone()).or_insert_with(|| {
                self.model.import(&options).map(|graph| runners(graph, self.compile))
            }) {
                Ok(all) => {
                    let fed: Vec<Tensor> = fed.into_iter().map(|(_, x)| x).collect();
                    return all.iter().map(|(way, run)| (*way, run(&fed))).collect();
                }
                Err(Error::NeedsValue { input, .. }) => {
                    let position = fed.iter().position(|(name, _)| name == input);
                    options.constants.extend([fed.remove(position.expect("a fed input"))]);
                }
                Err(error) => return vec![("import", Err(error.to_string()))],
            }
        }
    }

    #[track_caller]
    pub fn check(&self, inputs: &[&str], outputs: &[&str]) -> &Self {
        self.check_as(&format!("{inputs:?}"), inputs, outputs)
    }

    #[track_caller]
    fn check_as(&self, context: &str, inputs: &[&str], outputs: &[&str]) -> &Self {
        for (way, outcome) in self.run(inputs) {
            match outcome {
                Ok(got) => assert_close(&got, outputs, &format!("{way}: {context}")),
                Err(error) => panic!("{way}: {context}\n{error}"),
            }
        }
        self
    }

    /// Expects an error, on import or in the run, that contains `message`.
    #[track_caller]
    pub fn refuses(&self, inputs: &[&str], message: &str) -> &Self {
        for (way, outcome) in self.run(inputs) {
            match outcome {
                Ok(got) => panic!("{way}: {inputs:?} gave {got:?}"),
                Err(error) => assert!(error.contains(message), "{way}: {inputs:?}: {error}"),
            }
        }
        self
    }
}

/// How a single operator gets its operands. Each way takes other paths through the importer.
#[derive(Clone, Copy, Debug)]
enum Operands {
    FixedShapes,
    /// Every axis is a symbol, except that of an `i64` vector, whose length can decide a rank.
    SymbolicShapes,
    /// As in most models: the first has a symbolic shape, and the others are constants.
    Weights,
    Constants,
}

/// One operator. Its node is called `y0`.
#[derive(Clone)]
pub struct Case {
    operator: &'static str,
    opset: i64,
    attributes: Vec<(&'static str, Attribute)>,
}

/// `opset` is the version of the operator's own domain.
pub fn op(operator: &'static str, opset: i64) -> Case {
    Case { operator, opset, attributes: Vec::new() }
}

impl Case {
    pub fn with(mut self, name: &'static str, value: impl Into<Attribute>) -> Self {
        self.attributes.push((name, value.into()));
        self
    }

    /// The model, and those of `operands` that are its inputs. An empty operand is left out.
    fn program<'a>(
        &self,
        how: Operands,
        operands: &[&'a str],
        outputs: usize,
    ) -> (Program, Vec<&'a str>) {
        let mut writer = match self.operator.rsplit_once('.') {
            Some((domain, _)) => Writer::new(21).opset(domain, self.opset),
            None => Writer::new(self.opset),
        };
        let (mut names, mut inputs) = (vec![String::new(); operands.len()], Vec::new());
        for (position, &text) in operands.iter().enumerate().filter(|(_, text)| !text.is_empty()) {
            let (name, value) = (format!("x{position}"), tensor(text));
            let list = value.dtype() == DType::I64 && value.shape().len() == 1;
            let fixed = list || matches!(how, Operands::FixedShapes);
            let size = |(axis, size): (usize, &usize)| {
                if fixed { size.to_string() } else { format!("d{position}_{axis}") }
            };
            let shape: Vec<String> = value.shape().iter().enumerate().map(size).collect();
            writer = match (how, position) {
                (Operands::Constants, _) | (Operands::Weights, 1..) => {
                    writer.constant(&name, &value)
                }
                _ => {
                    inputs.push(text);
                    writer.input(&name, value.dtype(), &shape.join(","))
                }
            };
            names[position] = name;
        }
        let outputs = (0..outputs).map(|n| format!("y{n}")).collect::<Vec<_>>().join(",");
        let writer = writer.node(self.operator, &names.join(","), &outputs, &self.attributes);
        (Program::new(writer.output(&outputs)), inputs)
    }

    #[track_caller]
    pub fn check(&self, operands: &[&str], outputs: &[&str]) -> &Self {
        use Operands::*;
        for how in [FixedShapes, SymbolicShapes, Weights, Constants] {
            let (program, inputs) = self.program(how, operands, outputs.len());
            program.check_as(&format!("{} {operands:?}, {how:?}", self.operator), &inputs, outputs);
        }
        self
    }

    /// Expects an error that contains `message` at fixed shapes, and that names the node always.
    #[track_caller]
    pub fn refuses(&self, operands: &[&str], message: &str) -> &Self {
        use Operands::*;
        for (how, part) in [
            (FixedShapes, message),
            (SymbolicShapes, "`y0`"),
            (Weights, "`y0`"),
            (Constants, "`y0`"),
        ] {
            let (program, inputs) = self.program(how, operands, 1);
            program.refuses(&inputs, part);
        }
        self
    }
}
