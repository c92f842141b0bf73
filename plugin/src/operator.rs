//! [`Operator`], and the C callbacks through which it is registered with the host and called.

use std::any::Any;
use std::ffi::{CString, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Call, Node, Result, abi};

type ShapeFunction = Box<dyn Fn(&Node) -> Result<String> + Send + Sync>;
type Run = Box<dyn Fn(&Call) -> Result<()> + Send + Sync>;

/// A native operator: a name, a signature of input and output types, and a function.
pub struct Operator {
    name: String,
    signature: Signature,
    run: Run,
}

enum Signature {
    Stated(String),
    Function(ShapeFunction),
}

impl Operator {
    /// `name` is an ONNX domain and name, as in `com.example.Eigh`. `signature` is as in
    /// `f32[b, n, n] -> f32[b, n], f32[b, n, n]`, where:
    ///
    /// - A size is a name, a number, or a formula such as `2*n` or `min(m, n)`.
    /// - `...` stands for any axes, and one capital letter for any element type: `T[..., n]`.
    /// - A name that only outputs have gets its value from [`Call::set_size`].
    pub fn new(
        name: impl Into<String>,
        signature: impl Into<String>,
        run: impl Fn(&Call) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            signature: Signature::Stated(signature.into()),
            run: Box::new(run),
        }
    }

    /// Makes an operator whose signature depends on the node. The function `signature` returns it
    /// in the form that [`Operator::new`] takes, and must return the same text for the same
    /// attributes, types and ranks.
    pub fn with_shape_function(
        name: impl Into<String>,
        signature: impl Fn(&Node) -> Result<String> + Send + Sync + 'static,
        run: impl Fn(&Call) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let signature = Signature::Function(Box::new(signature));
        Self { name: name.into(), signature, run: Box::new(run) }
    }
}

impl std::fmt::Debug for Operator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operator").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Turns a panic into an error, since none may unwind into the host.
pub fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|payload| Err(panic_message(&*payload).into()))
}

/// The error message for a panic with this payload.
pub fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    format!("it panicked: {}", text.or(payload.downcast_ref().copied()).unwrap_or("no message"))
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("there is no 0 left")
}

fn status(node: &Node, work: impl FnOnce() -> Result<()>) -> c_int {
    caught(work).map_or_else(|error| node.fail(&c_text(&error.to_string())), |()| 0)
}

unsafe extern "C" fn shape(
    host: *const abi::Host,
    raw: *mut abi::Call,
    state: *mut c_void,
) -> c_int {
    // SAFETY: `state` is the boxed operator from `register`, which lives until `destroy`.
    let (node, operator) = (Node { host, raw }, unsafe { &*state.cast::<Operator>() });
    status(&node, || match &operator.signature {
        Signature::Stated(text) => node.set_signature(text.clone()),
        Signature::Function(write) => node.set_signature(write(&node)?),
    })
}

unsafe extern "C" fn run(host: *const abi::Host, raw: *mut abi::Call, state: *mut c_void) -> c_int {
    // SAFETY: `state` is the boxed operator from `register`, which lives until `destroy`.
    let (call, operator) = (Call(Node { host, raw }), unsafe { &*state.cast::<Operator>() });
    status(&call, || (operator.run)(&call))
}

unsafe extern "C" fn destroy(state: *mut c_void) {
    // SAFETY: `state` is the boxed operator from `register`, and the host calls this once, last.
    let operator = unsafe { Box::from_raw(state.cast::<Operator>()) };
    // Ignore a panic, since no call is left to report it to.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(operator)));
}

/// Registers `operators` with the host, and returns the ABI version. The entry point calls this.
///
/// # Safety
///
/// `host` and `registry` must be the arguments that a host passed to the entry point.
pub unsafe fn register(
    host: *const abi::Host,
    registry: *mut abi::Registry,
    operators: impl FnOnce() -> Vec<Operator>,
) -> u32 {
    // SAFETY: the caller passes a host's table, and every version of it starts with its number.
    if unsafe { host.cast::<u32>().read() } != abi::VERSION {
        return abi::VERSION;
    }
    let add = |operator: Operator| {
        let name = c_text(&operator.name);
        let stated = match &operator.signature {
            Signature::Stated(text) => Some(c_text(text)),
            Signature::Function(_) => None,
        };
        let op = abi::Op {
            name: name.as_ptr(),
            signature: stated.as_ref().map_or(std::ptr::null(), |text| text.as_ptr()),
            shape: stated.is_none().then_some(shape),
            run: Some(run),
            state: Box::into_raw(Box::new(operator)).cast(),
            destroy: Some(destroy),
        };
        // SAFETY: the table's version was checked above. The host copies the strings before it
        // returns.
        unsafe { ((*host).add)(registry, &op) }
    };
    match caught(|| Ok(operators())) {
        Ok(operators) => operators.into_iter().for_each(add),
        // SAFETY: the table's version was checked above. The host copies the string before it
        // returns.
        Err(error) => unsafe { ((*host).refuse)(registry, c_text(&error.to_string()).as_ptr()) },
    }
    abi::VERSION
}
