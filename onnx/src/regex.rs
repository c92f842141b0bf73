//! Compiles regular expressions in the syntax of RE2, which ONNX prescribes, to the automata that
//! `anyshape_program::strings` runs. So the runtime links no regular expression library.

use anyshape_core::Tensor;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};
use rustc_hash::FxHashMap;

use crate::error::{Problem, Result};

/// The most bytes of an automaton, whose size can be exponential in that of its pattern.
const MAX_BYTES: usize = 16 << 20;

/// The automaton of `pattern`, in the layout of `ir/program/src/strings/patterns.rs`.
pub fn automaton(pattern: &str) -> Result<Tensor> {
    let refuse = |error: &(dyn std::error::Error + 'static)| {
        let cause = std::iter::successors(Some(error), |it| it.source()).last().unwrap_or(error);
        Problem::Unsupported(format!("its pattern cannot be used: {cause}"))
    };
    let config = dense::Config::new()
        .match_kind(MatchKind::All)
        .start_kind(StartKind::Anchored)
        .dfa_size_limit(Some(MAX_BYTES))
        .determinize_size_limit(Some(MAX_BYTES));
    let mut builder = dense::Builder::new();
    builder.thompson(regex_automata::nfa::thompson::Config::new().nfa_size_limit(Some(MAX_BYTES)));
    let dfa = builder.configure(config).build(&translated(pattern)).map_err(|it| refuse(&it))?;

    let mut table = Vec::from_iter((0..=255).map(|byte| u32::from(dfa.byte_classes().get(byte))));
    let classes =
        Vec::from_iter(dfa.byte_classes().representatives(..).filter_map(|it| it.as_u8()));
    let (mut states, mut names) = (Vec::new(), FxHashMap::default());
    let mut name = |state, states: &mut Vec<_>| match dfa.is_dead_state(state) {
        true => 0,
        false => *names.entry(state).or_insert_with(|| {
            states.push(state);
            (256 + 257 + (states.len() - 1) * (2 + classes.len())) as u32
        }),
    };
    for before in (0..=255).map(Some).chain([None]) {
        let config = start::Config::new().anchored(Anchored::Yes).look_behind(before);
        table.push(name(dfa.start_state(&config).map_err(|it| refuse(&it))?, &mut states));
    }
    let mut next = 0;
    while let Some(&state) = states.get(next) {
        table
            .extend([state, dfa.next_eoi_state(state)].map(|it| u32::from(dfa.is_match_state(it))));
        table.extend(classes.iter().map(|&byte| name(dfa.next_state(state, byte), &mut states)));
        next += 1;
    }
    Ok(Tensor::new(&[table.len()], &table)?)
}

/// A pattern of RE2's in the syntax of the `regex` crates. In RE2, `\d`, `\s`, `\w` and `\b` know only
/// ASCII, `\Q..\E` quotes, and classes do not nest and have no set operators.
fn translated(pattern: &str) -> String {
    let literal = |c: char| format!(r"\x{{{:x}}}", u32::from(c));
    let (mut result, mut rest) = (String::new(), pattern);
    // Within a class, the length that `result` had at its first member.
    let mut class = None;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        match (c, rest.chars().next()) {
            ('\\', Some('Q')) => {
                let quoted;
                (quoted, rest) = rest[1..].split_once(r"\E").unwrap_or((&rest[1..], ""));
                result.extend(quoted.chars().map(literal));
            }
            ('\\', Some(escaped)) => {
                rest = &rest[escaped.len_utf8()..];
                let negated = if escaped.is_ascii_uppercase() { "^" } else { "" };
                result += &match escaped {
                    'd' | 'D' => format!("[{negated}0-9]"),
                    's' | 'S' => format!(r"[{negated}\t\n\f\r ]"),
                    'w' | 'W' => format!("[{negated}0-9A-Za-z_]"),
                    'b' | 'B' => format!(r"(?-u:\{escaped})"),
                    'p' | 'P' | 'x' if rest.starts_with('{') => {
                        let name = rest.split_inclusive('}').next().unwrap_or_default();
                        rest = &rest[name.len()..];
                        format!(r"\{escaped}{name}")
                    }
                    _ if escaped.is_ascii_punctuation() => literal(escaped),
                    _ => format!(r"\{escaped}"),
                };
            }
            ('[', next) if class.is_none() => {
                result += if next == Some('^') { "[^" } else { "[" };
                (rest, class) = (rest.strip_prefix('^').unwrap_or(rest), Some(result.len()));
            }
            ('[', Some(':')) if let Some((name, after)) = rest.split_once(":]") => {
                result += &format!("[{name}:]");
                rest = after;
            }
            (']', _) if class.is_some_and(|start| start < result.len()) => {
                result.push(c);
                class = None;
            }
            ('[' | ']' | '&' | '~', _) => result += &literal(c),
            ('-', _) if result.ends_with('-') => result += &literal(c),
            // A brace that starts no count is an ordinary character.
            ('{', next) if !next.is_some_and(|next| next.is_ascii_digit()) => result += &literal(c),
            _ => result.push(c),
        }
    }
    result
}
