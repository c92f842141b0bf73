//! Loads, stores, atomics and asynchronous copies. An address counts only in the state space that
//! the instruction names.

use super::{Action, independent, literal, named, unknown};
use crate::Result;
use crate::block::{State, lanes_of};
use crate::kernel::{Names, Register};
use crate::types::Type;

/// The widest access, in bytes.
const WIDEST: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Address(pub (Register, u64));

impl Address {
    pub fn at(self, state: &State<'_>, lane: usize) -> u64 {
        state.warp.registers[self.0.0][lane].wrapping_add(self.0.1)
    }
}

/// Up to 16 bytes as one little-endian number.
#[inline]
pub(super) fn number(bytes: &[u8]) -> u128 {
    let mut all = [0; WIDEST];
    match bytes.len() {
        WIDEST => all.copy_from_slice(bytes),
        4 => all[..4].copy_from_slice(bytes),
        len => all[..len].copy_from_slice(bytes),
    }
    u128::from_le_bytes(all)
}

fn write(bytes: &mut [u8], number: u128) {
    bytes.copy_from_slice(&number.to_le_bytes()[..bytes.len()]);
}

/// The type and the registers of a load or a store.
fn elements(shape: &[&str], text: &str, names: &mut Names<'_>) -> Result<(Type, Vec<Register>)> {
    let registers = names.vector(text)?;
    let ty = match (shape, registers.len()) {
        ([ty], 1) | (["v2", ty], 2) | (["v4", ty], 4) => named(ty)?,
        _ => return unknown(),
    };
    if ty.bytes() * registers.len() > WIDEST { unknown() } else { Ok((ty, registers)) }
}

pub(super) fn decode(words: &[&str], texts: &[&str], names: &mut Names<'_>) -> Result<Action> {
    match (words, texts) {
        (["ld", "param", ty], [to, from]) => {
            let (extend, target) = (named(ty)?.extender(), names.target(to)?);
            let from = Address(names.address(from)?);
            independent(move |state| {
                lanes_of(state.active).try_for_each(|lane| {
                    let address = from.at(state, lane);
                    let word =
                        state.arguments.get(address as usize / 8).ok_or("no such parameter")?;
                    state.warp.registers[target][lane] = extend(word >> (address % 8 * 8));
                    Ok(())
                })
            })
        }
        (
            ["ld", space @ "global", "nc", shape @ ..]
            | ["ld", space @ ("global" | "shared"), shape @ ..],
            [to, from],
        ) => load(*space == "shared", elements(shape, to, names)?, Address(names.address(from)?)),
        (["st", space @ ("global" | "shared"), shape @ ..], [to, from]) => {
            store(*space == "shared", elements(shape, from, names)?, Address(names.address(to)?))
        }
        (
            ["atom", "relaxed", "sys", "global", op, ty] | ["atom", "global", op, ty],
            [old, at, rest @ ..],
        ) => {
            let (ty, old, at) = (named(ty)?, names.target(old)?, Address(names.address(at)?));
            let (operands, update): (_, fn([i128; 3]) -> i128) = match (*op, rest) {
                ("cas", [b, c]) => ([b, c], |[a, b, c]| if a == b { c } else { a }),
                ("max", [b]) if !ty.is_float() => ([b, b], |[a, b, _]| a.max(b)),
                _ => return unknown(),
            };
            let (b, c) = (names.source(operands[0])?, names.source(operands[1])?);
            independent(move |state| {
                lanes_of(state.active).try_for_each(|lane| {
                    let address = at.at(state, lane);
                    let (bytes, registers) =
                        (state.global.access(address, ty.bytes())?, &mut state.warp.registers);
                    let values = [number(bytes) as u64, registers[b][lane], registers[c][lane]];
                    write(bytes, update(values.map(|x| ty.integer(x))) as u128);
                    registers[old][lane] = values[0];
                    Ok(())
                })
            })
        }
        (["cp", "async", cache @ ("ca" | "cg"), "shared", "global"], [to, from, size, taken]) => {
            let len @ (4 | 8 | WIDEST) = literal(size)? else { return unknown() };
            if *cache == "cg" && len != WIDEST {
                return unknown();
            }
            let (to, from) = (Address(names.address(to)?), Address(names.address(from)?));
            start_copy(to, from, len, names.source(taken)?)
        }
        (["cp", "async", "commit_group"], []) => independent(|state| {
            lanes_of(state.active).for_each(|lane| state.warp.copies[lane].commit());
            Ok(())
        }),
        (["cp", "async", "wait_group"], [pending]) => {
            let pending = literal(pending)?;
            independent(move |State { warp, shared, active, .. }| {
                lanes_of(*active).try_for_each(|lane| {
                    let (thread, mut done) =
                        (warp.first_thread + lane, warp.copies[lane].wait(pending));
                    done.try_for_each(|(address, len)| shared.finish_copy(address, len, thread))
                })
            })
        }
        _ => unknown(),
    }
}

fn load(is_shared: bool, (ty, targets): (Type, Vec<Register>), from: Address) -> Result<Action> {
    let (len, bits, extend) = (ty.bytes() * targets.len(), ty.bits(), ty.extender());
    independent(move |state| {
        lanes_of(state.active).try_for_each(|lane| {
            let (address, thread) = (from.at(state, lane), state.warp.first_thread + lane);
            let mut all = match (is_shared, len) {
                // With a constant length, the check for races is vectorised.
                (true, WIDEST) => number(state.shared.load(address, WIDEST, thread)?),
                (true, _) => number(state.shared.load(address, len, thread)?),
                (false, _) => number(state.global.access(address, len)?),
            };
            for &target in &targets {
                state.warp.registers[target][lane] = extend(all as u64);
                all >>= bits;
            }
            Ok(())
        })
    })
}

fn store(is_shared: bool, (ty, sources): (Type, Vec<Register>), to: Address) -> Result<Action> {
    let (len, bits) = (ty.bytes() * sources.len(), ty.bits());
    let element = Type::Int { bits, signed: false }.extender();
    independent(move |state| {
        lanes_of(state.active).try_for_each(|lane| {
            let (address, thread) = (to.at(state, lane), state.warp.first_thread + lane);
            let values = sources.iter().rev().map(|&it| element(state.warp.registers[it][lane]));
            let all = values.fold(0, |all, value| all << bits | u128::from(value));
            let bytes = match is_shared {
                true => state.shared.store(address, len, thread)?,
                false => state.global.access(address, len)?,
            };
            write(bytes, all);
            Ok(())
        })
    })
}

/// `cp.async`, which reads the number of bytes in `taken` and fills the rest of `len` with zeros.
fn start_copy(to: Address, from: Address, len: usize, taken: Register) -> Result<Action> {
    independent(move |state| {
        lanes_of(state.active).try_for_each(|lane| {
            let (to, from, mut bytes) = (to.at(state, lane), from.at(state, lane), [0; WIDEST]);
            match state.warp.registers[taken][lane] as u32 as usize {
                0 => {}
                taken if taken == len => {
                    bytes[..len].copy_from_slice(state.global.access(from, len)?)
                }
                taken => {
                    return Err(format!("a copy of {taken} bytes in {len} is not implemented"));
                }
            }
            state.warp.copies[lane].open.push((to, len));
            state.shared.start_copy(to, &bytes[..len], state.warp.first_thread + lane)
        })
    })
}
