//! Matches regular expressions, which the compiler has turned into deterministic automata. The
//! longest match counts.
//!
//! An automaton is a `u32` vector. Its first 256 entries are the class of each byte. The next 257 are
//! the start state after each byte, and at the start of the text. The states follow. Each is named by
//! its position, with 0 for failure, and holds two flags and its successor for each class. The flags
//! say whether a match ends just before the byte that led to it, and whether one does if the text ends.

use std::ops::Range;

use anyshape_core::Tensor;

use super::Result;

pub struct Pattern<'t>(&'t [u32]);

impl<'t> Pattern<'t> {
    pub fn new(automaton: Option<&'t Tensor>) -> Result<Self> {
        automaton.and_then(|it| it.as_slice().ok()).map(Self).ok_or("it needs an automaton".into())
    }

    fn entry(&self, position: usize) -> usize {
        self.0.get(position).map_or(0, |&entry| entry as usize)
    }

    fn longest_at(&self, text: &str, start: usize) -> Option<Range<usize>> {
        let before = start.checked_sub(1).map_or(256, |at| text.as_bytes()[at].into());
        let (mut state, mut end) = (self.entry(256 + before), None);
        for (at, &byte) in text.as_bytes().iter().enumerate().skip(start) {
            if state == 0 {
                break;
            }
            state = self.entry(state + 2 + self.entry(byte.into()));
            end = (state != 0 && self.entry(state) == 1).then_some(at).or(end);
        }
        end = (state != 0 && self.entry(state + 1) == 1).then_some(text.len()).or(end);
        end.filter(|&end| text.is_char_boundary(end)).map(|end| start..end)
    }

    fn find(&self, text: &str, from: usize) -> Option<Range<usize>> {
        let mut starts = (from..=text.len()).filter(|&start| text.is_char_boundary(start));
        starts.find_map(|start| self.longest_at(text, start))
    }

    pub fn matches_all_of(&self, text: &str) -> bool {
        self.longest_at(text, 0) == Some(0..text.len())
    }

    /// The matches in `text` that have at least `least` characters, which is 1 or more.
    pub fn matches<'s>(&self, text: &'s str, least: usize) -> Vec<&'s str> {
        let (mut all, mut from) = (Vec::new(), 0);
        while let Some(found) = self.find(text, from) {
            from = after_character(text, found.start);
            if text[found.clone()].chars().count() >= least {
                from = found.end;
                all.push(&text[found]);
            }
        }
        all
    }

    /// The pieces of `text` between matches that have at least `least` characters.
    pub fn split<'s>(&self, text: &'s str, least: usize) -> Vec<&'s str> {
        let (mut all, mut from) = (Vec::new(), 0);
        while let Some(found) = self.find(text, from) {
            all.push(&text[from..found.start]);
            from = if found.is_empty() { after_character(text, found.end) } else { found.end };
        }
        all.extend(text.get(from..));
        all.retain(|piece| piece.chars().count() >= least);
        all
    }
}

fn after_character(text: &str, start: usize) -> usize {
    start + text[start..].chars().next().map_or(1, char::len_utf8)
}
