//! Decodes an instruction into a closure that executes it for a warp.

mod access;
mod convert;
mod float;
mod integer;
mod matrix;

use crate::Result;
use crate::block::{LANES, State};
use crate::kernel::{Names, Register};
use crate::syntax::{self, Text};
use crate::types::Type;

type Step = Box<dyn Fn(&mut State<'_>) -> Result + Send + Sync>;

pub enum Action {
    /// Each lane runs it by itself.
    Independent(Step),
    /// The whole warp must run it together.
    Collective(Step),
    Barrier,
    /// A jump to an instruction, or with `None` the end of the thread.
    Branch(Option<usize>),
}

fn independent(step: impl Fn(&mut State<'_>) -> Result + Send + Sync + 'static) -> Result<Action> {
    Ok(Action::Independent(Box::new(step)))
}

fn collective(step: impl Fn(&mut State<'_>) -> Result + Send + Sync + 'static) -> Result<Action> {
    Ok(Action::Collective(Box::new(step)))
}

fn unknown<T>() -> Result<T> {
    Err("unknown instruction".into())
}

fn named(name: &str) -> Result<Type> {
    Type::named(name).map_or_else(unknown, Ok)
}

fn literal(text: &str) -> Result<usize> {
    syntax::literal(text).map(|it| it as usize).ok_or_else(|| format!("`{text}` is not a literal"))
}

/// The operands of an instruction that computes one register.
struct Operands<'a, 't> {
    texts: &'a [&'a str],
    names: &'a mut Names<'t>,
}

impl Operands<'_, '_> {
    fn registers<const N: usize>(self) -> Result<(Register, [Register; N])> {
        let [target, sources @ ..] = self.texts else { return unknown() };
        let sources = sources.iter().map(|it| self.names.source(it)).collect::<Result<Vec<_>>>()?;
        Ok((self.names.target(target)?, sources.try_into().or_else(|_| unknown())?))
    }

    /// The action that applies `function` in each lane.
    fn map<const N: usize>(
        self,
        function: impl Fn([u64; N]) -> u64 + Copy + Send + Sync + 'static,
    ) -> Result<Action> {
        let (target, sources) = self.registers()?;
        independent(move |state| {
            state.map(target, sources, function);
            Ok(())
        })
    }
}

pub fn decode(text: &Text<'_>, names: &mut Names<'_>) -> Result<Action> {
    let (words, texts) = (&text.words[..], &text.operands[..]);
    match (words, texts) {
        (["ret" | "exit"], []) => Ok(Action::Branch(None)),
        (["bra"] | ["bra", "uni"], [label]) => Ok(Action::Branch(Some(names.label(label)?))),
        (["bar", "sync"], ["0"]) => Ok(Action::Barrier),
        // Kernels run one after another, and a write is at once visible to the tensor cores.
        (["griddepcontrol", "wait" | "launch_dependents"], [])
        | (["fence", "proxy", "async", "shared::cta"], []) => independent(|_| Ok(())),
        (["shfl", "sync", "idx", "b32"], [operands @ .., "31", "-1"]) => {
            let (target, [value, lane]) = Operands { texts: operands, names }.registers()?;
            collective(move |state| {
                let values = state.warp.registers[value];
                state.map(target, [lane], |[lane]| values[lane as usize % LANES]);
                Ok(())
            })
        }
        (["ld" | "st" | "cp" | "atom" | "red", ..], _) => access::decode(words, texts, names),
        (["ldmatrix" | "mma" | "wgmma", ..], _) => matrix::decode(words, texts, names),
        (["mov", ty], [to, from]) => convert::mov(named(ty)?, to, from, names),
        (["cvt", modifiers @ .., to, from], _) => {
            convert::cvt(modifiers, to, named(from)?, Operands { texts, names })
        }
        (["selp", ty], _) => {
            named(ty)?;
            Operands { texts, names }.map(|[a, b, c]| if c & 1 == 1 { a } else { b })
        }
        ([words @ .., ty], _) => match named(ty)? {
            ty if ty.is_float() => float::decode(words, ty, Operands { texts, names }),
            ty => integer::decode(words, ty, Operands { texts, names }),
        },
        _ => unknown(),
    }
}
