//! Cuts one line of a printed nest into tokens.

use std::str::FromStr;

/// Longer marks come before those that they start with.
const MARKS: [&str; 14] =
    ["..=", "..", "+=", "=", "(", ")", "[", "]", "{", "}", ",", ";", ":", "*"];

/// The tokens of a line that have not been read yet.
pub struct Line<'t>(&'t str);

impl<'t> Line<'t> {
    pub fn new(text: &'t str) -> Self {
        Self(text.trim())
    }

    /// The next mark or word. It is empty at the end of the line.
    pub fn peek(&self) -> &'t str {
        let mark_at = |at: usize| MARKS.iter().find(|mark| self.0[at..].starts_with(**mark));
        let ends_word = |&(at, c): &(usize, char)| c.is_whitespace() || mark_at(at).is_some();
        let end = self.0.char_indices().find(ends_word).map_or(self.0.len(), |(at, _)| at);
        &self.0[..mark_at(0).map_or(end, |mark| mark.len())]
    }

    pub fn next(&mut self) -> &'t str {
        let token = self.peek();
        self.0 = self.0[token.len()..].trim_start();
        token
    }

    /// Reads `token` if it is next.
    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.next() == token
    }

    /// Reads each of the space-separated `tokens`.
    pub fn expect(&mut self, tokens: &str) -> Result<(), String> {
        tokens.split(' ').try_for_each(|token| {
            self.take(&format!("`{token}`"), |found| (found == token).then_some(()))
        })
    }

    /// Reads the next token, if `read` makes something of it. `wanted` describes that for the error.
    pub fn take<T>(
        &mut self,
        wanted: &str,
        read: impl FnOnce(&'t str) -> Option<T>,
    ) -> Result<T, String> {
        match self.next() {
            "" => Err(format!("expected {wanted}, found the end of the line")),
            token => read(token).ok_or_else(|| format!("expected {wanted}, found `{token}`")),
        }
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T, String> {
        self.take("a number", |token| token.parse().ok())
    }

    /// Reads `tokens` and then a number.
    pub fn number_after<T: FromStr>(&mut self, tokens: &str) -> Result<T, String> {
        self.expect(tokens).and_then(|()| self.number())
    }

    pub fn end(&self) -> Result<(), String> {
        if self.0.is_empty() { Ok(()) } else { Err(format!("unexpected `{}`", self.peek())) }
    }
}
