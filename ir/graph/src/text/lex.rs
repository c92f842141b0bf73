//! The lexer of the graph's text form, and the cursor that the parser moves over its tokens.

use std::fmt;
use std::ops::Range;

use anyshape_core::Dim;

use super::dims::Meanings;
use super::{ParseError, Result};

/// Keeps the parser, and everything that walks what it builds, within a small stack.
const MAX_DEPTH: usize = 128;

/// The punctuation tokens. A longer one comes before any that is its prefix.
const MARKS: [&str; 23] = [
    "...", "->", "==", "!=", "<=", ">=", "<", ">", "=", "+", "-", "*", "/", ":", ",", "(", ")",
    "[", "]", "{", "}", "$", "@",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Word,
    Number,
    /// `%name`.
    Value,
    /// A string in double quotes.
    Quoted,
    Mark,
    /// A line break outside round and square brackets.
    Newline,
    End,
}

#[derive(Clone, Copy)]
pub struct Token<'t> {
    pub kind: Kind,
    /// The source text, with any quotes or the `%` of a value.
    pub text: &'t str,
    offset: usize,
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Newline => f.write_str("the end of the line"),
            Kind::End => f.write_str("the end of the file"),
            _ => write!(f, "`{:.60}`", self.text),
        }
    }
}

impl Token<'_> {
    /// The name that a word or a quoted string stands for.
    pub fn name(self) -> Option<String> {
        match self.kind {
            Kind::Word => Some(self.text.to_owned()),
            Kind::Quoted => unescape(&self.text[1..self.text.len() - 1]),
            _ => None,
        }
    }
}

/// Undoes the escapes of Rust's string literals.
fn unescape(mut text: &str) -> Option<String> {
    let mut plain = String::new();
    while let Some((before, after)) = text.split_once('\\') {
        let (escape, rest) = after.split_at_checked(1)?;
        text = rest;
        plain.push_str(before);
        plain.push(match escape {
            "n" => '\n',
            "r" => '\r',
            "t" => '\t',
            "0" => '\0',
            "\\" | "\"" | "'" => escape.chars().next()?,
            "u" => {
                let digits;
                (digits, text) = rest.strip_prefix('{')?.split_once('}')?;
                char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
            }
            _ => return None,
        });
    }
    Some(plain + text)
}

/// The kind and length of the token that `text` starts with.
fn scan(text: &str) -> Result<(Kind, usize), String> {
    let bytes = text.as_bytes();
    let run = |more: &dyn Fn(usize) -> bool| (1..bytes.len()).find(|&at| !more(at));
    let in_word = |at: usize| bytes[at].is_ascii_alphanumeric() || bytes[at] == b'_';
    let in_value = |at: usize| in_word(at) || bytes[at] == b'.';
    let in_number = |at| in_value(at) || matches!(bytes[at - 1..=at], [b'e' | b'E', b'+' | b'-']);
    let (kind, end) = match bytes {
        [b'\n' | b'\r', ..] => (Kind::Newline, Some(1)),
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => (Kind::Number, run(&in_number)),
        [b'%', _, ..] if in_value(1) => (Kind::Value, run(&in_value)),
        [b'"', ..] => {
            let mut at = 1;
            while !matches!(bytes.get(at), None | Some(b'"' | b'\n' | b'\r')) {
                at += if bytes[at] == b'\\' { 2 } else { 1 };
            }
            if bytes.get(at) != Some(&b'"') {
                return Err("this quote is not closed on its line".into());
            }
            (Kind::Quoted, Some(at + 1))
        }
        _ if in_word(0) => (Kind::Word, run(&in_word)),
        _ => match MARKS.iter().find(|mark| text.starts_with(**mark)) {
            Some(mark) => (Kind::Mark, Some(mark.len())),
            None => {
                let found = text.chars().next().unwrap_or(' ');
                let hint = "; a name with letters outside ASCII goes in double quotes";
                return Err(format!(
                    "unexpected {found:?}{}",
                    if found.is_alphabetic() { hint } else { "" }
                ));
            }
        },
    };
    Ok((kind, end.unwrap_or(bytes.len())))
}

/// The tokens of a text, and a place in them.
pub struct Tokens<'t> {
    source: &'t str,
    /// The tokens. The last is [`Kind::End`], which is never consumed.
    tokens: Vec<Token<'t>>,
    /// The position of the next token.
    pub next: usize,
    depth: usize,
    pub meanings: Meanings,
    /// Whether an operator's definition is being parsed. Its nodes are attributed to the node that
    /// uses it.
    pub in_operator: bool,
    /// Whether physical operators stay as they are, which only a dump may ask for.
    pub keeps_physical: bool,
    /// The divisors of sizes, as opposed to indices, in the current line.
    pub divisors: Vec<Dim>,
}

impl<'t> Tokens<'t> {
    pub fn new(source: &'t str) -> Result<Self> {
        let mut this = Self {
            source,
            tokens: Vec::new(),
            next: 0,
            depth: 0,
            meanings: Meanings::default(),
            in_operator: false,
            keeps_physical: false,
            divisors: Vec::new(),
        };
        let (mut rest, mut open) = (source, 0usize);
        loop {
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() && c != '\n' && c != '\r');
            if rest.starts_with('#') {
                rest = rest.trim_start_matches(|c| c != '\n' && c != '\r');
            }
            let mut token = Token { kind: Kind::End, text: "", offset: source.len() - rest.len() };
            if rest.is_empty() {
                this.tokens.push(token);
                return Ok(this);
            }
            let (kind, length) = scan(rest).map_err(|message| this.error(token, message))?;
            (token.kind, (token.text, rest)) = (kind, rest.split_at(length));
            match token.text {
                "(" | "[" => open += 1,
                ")" | "]" => open = open.saturating_sub(1),
                _ => {}
            }
            if kind != Kind::Newline || open == 0 {
                this.tokens.push(token);
            }
        }
    }

    /// The tokens of a file, after the line with its version.
    pub fn of_file(text: &'t str) -> Result<Self> {
        let start = text.len() - anyshape_core::foreign::strip_bom(text.as_bytes()).len();
        let mut tokens = Self::new(&text[start..])?;
        tokens.skip_blank_lines();
        tokens.take("`anyshape 1`", |token| (token.text == "anyshape").then_some(()))?;
        if !tokens.eat("1") && !tokens.eat("2") {
            return Err(tokens.expected("version 1 or 2, which are all that this anyshape reads"));
        }
        tokens.end_line().map(|()| tokens)
    }

    /// The positions of the tokens of each `input` line that is left in this block.
    pub fn input_lines(&self) -> Vec<Range<usize>> {
        let (mut lines, mut start, mut depth) = (Vec::new(), self.next, 0);
        for line in self.rest().split(|token| token.kind == Kind::Newline) {
            if depth == 0 && line.windows(2).any(|two| [two[0].text, two[1].text] == ["=", "input"])
            {
                lines.push(start..start + line.len());
            }
            start += line.len() + 1;
            for token in line {
                depth += i64::from(token.text == "{") - i64::from(token.text == "}");
                if depth < 0 {
                    return lines;
                }
            }
        }
        lines
    }

    /// The tokens at these positions.
    pub fn span(&self, positions: Range<usize>) -> Vec<Token<'t>> {
        self.tokens[positions].to_vec()
    }

    /// Lookahead: parses with `read`, and then restores the position.
    pub fn ahead<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (start, found) = (self.next, read(self));
        self.next = start;
        found
    }

    pub fn error(&self, at: Token<'_>, message: impl Into<String>) -> ParseError {
        let before = self.source[..at.offset].replace("\r\n", "\n");
        let lines: Vec<&str> = before.split(['\n', '\r']).collect();
        let column = lines[lines.len() - 1].chars().count() + 1;
        ParseError { line: lines.len(), column, message: message.into() }
    }

    /// An error at the next token, which is not `wanted`.
    pub fn expected(&self, wanted: &str) -> ParseError {
        self.error(self.peek(), format!("expected {wanted}, found {}", self.peek()))
    }

    /// The tokens that have not been read.
    pub fn rest(&self) -> &[Token<'t>] {
        &self.tokens[self.next..]
    }

    pub fn peek(&self) -> Token<'t> {
        self.tokens[self.next]
    }

    pub fn advance(&mut self) -> Token<'t> {
        let token = self.peek();
        self.next += usize::from(token.kind != Kind::End);
        token
    }

    /// Reads the word or mark `text`, if it is next.
    pub fn eat(&mut self, text: &str) -> bool {
        let found = self.peek().text == text;
        self.next += usize::from(found);
        found
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    /// Consumes the next token, if `read` accepts it.
    pub fn take<T>(
        &mut self,
        wanted: &str,
        read: impl FnOnce(Token<'t>) -> Option<T>,
    ) -> Result<T> {
        let value = read(self.peek()).ok_or_else(|| self.expected(wanted))?;
        self.advance();
        Ok(value)
    }

    pub fn name(&mut self) -> Result<String> {
        self.take("a name", Token::name)
    }

    pub fn whole<T: std::str::FromStr>(&mut self) -> Result<T> {
        self.take("a whole number that is not negative", |token| token.text.parse().ok())
    }

    pub fn skip_blank_lines(&mut self) {
        while self.peek().kind == Kind::Newline {
            self.advance();
        }
    }

    pub fn end_line(&mut self) -> Result<()> {
        let ends = |token: Token<'_>| matches!(token.kind, Kind::Newline | Kind::End).then_some(());
        self.take("the end of the line", ends).map(|()| self.skip_blank_lines())
    }

    /// Items between brackets, with commas between them and perhaps after the last.
    pub fn list<T>(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") && self.peek().text != close {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    /// Items between square brackets, and whether `...` comes before them.
    pub fn list_after_ellipsis<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<(bool, Vec<T>)> {
        let first = self.next + 1;
        let items = self.list(["[", "]"], |t| match t.peek().text {
            "..." if t.next == first => t.expect("...").map(|()| None),
            _ => item(t).map(Some),
        })?;
        Ok((matches!(items.first(), Some(None)), items.into_iter().flatten().collect()))
    }

    /// Runs `read` one nesting level deeper, up to [`MAX_DEPTH`].
    pub fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            return Err(self.error(self.peek(), format!("this is nested over {MAX_DEPTH} deep")));
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }
}
