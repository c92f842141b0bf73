//! An operator, and its way to the host through the C interface.

use std::any::Any;
use std::ffi::{CString, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Call, Node, Result, abi};

type ShapeFunction = Box<dyn Fn(&Node) -> Result<String> + Send + Sync>;
type Run = Box<dyn Fn(&Call) -> Result<()> + Send + Sync>;

/// A native operator: a name, the types that it takes and gives, and a function.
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

    /// The same, where `signature` writes one for each node. The same attributes, types and ranks
    /// must always give the same text.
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

/// What to report of a panic with this payload.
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
    // SAFETY: the host passes the state that `register` gave it.
    let (node, operator) = (Node { host, raw }, unsafe { &*state.cast::<Operator>() });
    status(&node, || match &operator.signature {
        Signature::Stated(text) => node.set_signature(text.clone()),
        Signature::Function(write) => node.set_signature(write(&node)?),
    })
}

unsafe extern "C" fn run(host: *const abi::Host, raw: *mut abi::Call, state: *mut c_void) -> c_int {
    // SAFETY: as above.
    let (call, operator) = (Call(Node { host, raw }), unsafe { &*state.cast::<Operator>() });
    status(&call, || (operator.run)(&call))
}

unsafe extern "C" fn destroy(state: *mut c_void) {
    // SAFETY: as above, and this is its last use.
    let operator = unsafe { Box::from_raw(state.cast::<Operator>()) };
    // There is no call left to fail.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(operator)));
}

/// Does the entry point's work.
///
/// # Safety
///
/// `host` and `registry` are what a host passes to the entry point.
pub unsafe fn register(
    host: *const abi::Host,
    registry: *mut abi::Registry,
    operators: impl FnOnce() -> Vec<Operator>,
) -> u32 {
    // SAFETY: every version of the table starts with its number.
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
        // SAFETY: the table is of this version, and the host copies the strings.
        unsafe { ((*host).add)(registry, &op) }
    };
    match caught(|| Ok(operators())) {
        Ok(operators) => operators.into_iter().for_each(add),
        // SAFETY: likewise.
        Err(error) => unsafe { ((*host).refuse)(registry, c_text(&error.to_string()).as_ptr()) },
    }
    abi::VERSION
}
