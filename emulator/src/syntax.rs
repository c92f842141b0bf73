//! Splits the text of a PTX module into kernels and statements.

use crate::Result;

pub struct Module<'t> {
    /// The architecture without its `sm_`, such as `90a`.
    pub target: &'t str,
    /// The name of the array of dynamic shared memory.
    pub shared: Option<&'t str>,
    pub entries: Vec<Entry<'t>>,
}

pub struct Entry<'t> {
    pub name: &'t str,
    /// Each parameter's name, and whether it is a pointer.
    pub parameters: Vec<(&'t str, bool)>,
    pub threads: usize,
    pub body: Vec<Statement<'t>>,
}

pub enum Statement<'t> {
    Label(&'t str),
    /// The name of registers. `%r<3>` declares `%r0` to `%r2`.
    Registers(&'t str),
    Instruction(Text<'t>),
}

/// An instruction, as in `@!%p1 add.s32 %r1, %r2, 4`.
pub struct Text<'t> {
    pub whole: &'t str,
    pub guard: Option<&'t str>,
    /// The opcode, and then its modifiers.
    pub words: Vec<&'t str>,
    pub operands: Vec<&'t str>,
}

pub fn without_comments(text: &str) -> String {
    text.lines().flat_map(|line| [line.split("//").next().unwrap_or(line), "\n"]).collect()
}

/// Parses a module that has no comments.
pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut parts = text.split(".visible .entry");
    let mut module = Module { target: "", shared: None, entries: Vec::new() };
    for line in parts.next().unwrap_or_default().lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] | [".version", _] | [".address_size", "64"] => {}
            [".target", name] => module.target = name.trim_start_matches("sm_"),
            [".extern", ".shared", ".align", _, ".b8", name] => {
                module.shared = name.strip_suffix("[];");
            }
            _ => return Err(format!("unknown directive `{line}`")),
        }
    }
    module.entries = parts.map(entry).collect::<Result<_>>()?;
    Ok(module)
}

fn cut(text: &str, at: char) -> Result<(&str, &str)> {
    let (before, after) = text.split_once(at).ok_or_else(|| format!("expected `{at}`"))?;
    Ok((before.trim(), after))
}

fn entry(text: &str) -> Result<Entry<'_>> {
    let (name, rest) = cut(text, '(')?;
    let (parameters, rest) = cut(rest, ')')?;
    let (directives, body) = cut(rest, '{')?;
    let parameter = |text| match str::split_whitespace(text).collect::<Vec<_>>()[..] {
        [".param", ".u64", name] => Ok((name, false)),
        [".param", ".u64", ".ptr", ".global", ".align", _, name] => Ok((name, true)),
        _ => Err(format!("unknown parameter `{text}`")),
    };
    let threads = match directives.split_whitespace().collect::<Vec<_>>()[..] {
        [".reqntid", threads] | [".reqntid", threads, ".minnctapersm", _] => threads.parse().ok(),
        _ => None,
    };
    Ok(Entry {
        name,
        parameters: parameters.split(',').map(parameter).collect::<Result<_>>()?,
        threads: threads.ok_or_else(|| format!("unknown directives `{directives}`"))?,
        body: statements(body)?,
    })
}

fn statements(body: &str) -> Result<Vec<Statement<'_>>> {
    let (mut all, mut rest) = (Vec::new(), body);
    loop {
        // A brace here opens or closes a scope, which only limits the names of temporaries.
        rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '{' || c == '}');
        let Some(first) = rest.split_whitespace().next() else { return Ok(all) };
        if let Some(label) = first.strip_suffix(':') {
            all.push(Statement::Label(label));
            rest = &rest[first.len()..];
            continue;
        }
        let whole;
        (whole, rest) = cut(rest, ';')?;
        let guard = first.strip_prefix('@');
        let (opcode, operands) = first_word(guard.map_or(whole, |_| first_word(whole).1));
        match opcode {
            ".pragma" => {}
            ".reg" => {
                all.extend(list(first_word(operands).1).into_iter().map(Statement::Registers))
            }
            _ => {
                let (words, operands) = (opcode.split('.').collect(), list(operands));
                all.push(Statement::Instruction(Text { whole, guard, words, operands }));
            }
        }
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

/// Splits at the commas that are outside braces.
pub fn list(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_separator = |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// The bits of an integer literal, or of a float in hexadecimal.
pub fn literal(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0x" | "0f" | "0d", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.parse::<i128>().ok().map(|number| number as u64),
    }
}
