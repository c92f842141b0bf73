//! The C functions for a model's state.

use std::ffi::c_char;
use std::io;

use anyshape_runtime::{Error, ErrorKind, State};

use crate::boundary::{Handle, Status, array, create, guarded, non_null, text};
use crate::calls::{Outputs, Tensor, borrow_all};
use crate::loading::ModelHandle;

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_new(
    model: Option<&ModelHandle>,
    state: Option<&mut Handle<State>>,
) -> Status {
    create(state, || non_null(model, "`model`")?.inner.new_state())
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_copy(
    state: Option<&State>,
    copy: Option<&mut Handle<State>>,
) -> Status {
    create(copy, || non_null(state, "`state`").cloned())
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_rows(state: Option<&State>) -> usize {
    state.map_or(0, State::rows)
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_length(state: Option<&State>, row: usize) -> usize {
    state.and_then(|state| state.lengths().get(row).copied()).unwrap_or(0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_state_select(
    state: Option<&mut State>,
    rows: *const usize,
    count: usize,
) -> Status {
    // SAFETY: the header requires `count` numbers.
    guarded(|| non_null(state, "`state`")?.select(unsafe { array(rows, count, "`rows`") }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_state_join(state: *mut State, other: *const State) -> Status {
    guarded(|| {
        // SAFETY: the header requires each to be null or a state. They may be one, so it is copied first.
        let other = non_null(unsafe { other.as_ref() }, "`other`")?.clone();
        // SAFETY: as above, and no reference to it is left.
        non_null(unsafe { state.as_mut() }, "`state`")?.join(&other)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_truncate(state: Option<&mut State>, length: usize) -> Status {
    guarded(|| non_null(state, "`state`")?.truncate(length))
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_truncate_row(
    state: Option<&mut State>,
    row: usize,
    length: usize,
) -> Status {
    guarded(|| non_null(state, "`state`")?.truncate_row(row, length))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_state_get(
    state: Option<&State>,
    name: *const c_char,
    value: Option<&mut Handle<Outputs>>,
) -> Status {
    create(value, || {
        // SAFETY: the header requires a C string.
        let name = unsafe { text(name, "`name`") }?;
        Ok(Outputs::of(
            non_null(state, "`state`")?.get(name)?.map(|tensor| (name.to_owned(), tensor)),
        ))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_state_set(
    state: Option<&mut State>,
    values: *const Tensor,
    count: usize,
) -> Status {
    // SAFETY: the header requires `count` valid tensors, which last until this function returns.
    guarded(|| non_null(state, "`state`")?.set(unsafe { borrow_all(values, count) }?))
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_save(
    state: Option<&State>,
    saved: Option<&mut Handle<Outputs>>,
) -> Status {
    create(saved, || {
        let mut bytes = Fallible(Vec::new());
        non_null(state, "`state`")?
            .save(&mut bytes)
            .map_err(|error| Error::new(ErrorKind::Memory, error))?;
        Ok(Outputs::of([(
            "state".to_owned(),
            anyshape_runtime::Tensor::new(&[bytes.0.len()], &bytes.0)?,
        )]))
    })
}

/// A vector that reports a lack of memory, where it would otherwise end the process.
struct Fallible(Vec<u8>);

impl io::Write for Fallible {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_reserve(bytes.len())?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyshape_state_load(
    state: Option<&mut State>,
    bytes: *const u8,
    length: usize,
) -> Status {
    // SAFETY: the header requires `length` bytes.
    guarded(|| non_null(state, "`state`")?.load(unsafe { array(bytes, length, "`bytes`") }?))
}

#[unsafe(no_mangle)]
pub extern "C" fn anyshape_state_free(_: Option<Box<State>>) {}
