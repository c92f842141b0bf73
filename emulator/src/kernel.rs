//! A kernel, decoded for execution. Every operand becomes a register, including the literals.

use std::collections::HashMap;

use crate::Result;
use crate::instructions::{self, Action};
use crate::memory::SHARED_START;
use crate::syntax::{self, Entry, Statement, Text};

/// The position of a register in a warp's register file.
pub type Register = usize;

/// What a register holds when its thread starts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Literal(u64),
    Thread,
    Block,
}

pub struct Instruction {
    /// A predicate, and the value at which the instruction runs.
    pub guard: Option<(Register, bool)>,
    pub action: Action,
    pub text: String,
}

pub struct Kernel {
    pub name: String,
    /// Whether each parameter is a pointer.
    pub pointers: Vec<bool>,
    pub threads: usize,
    pub registers: usize,
    pub presets: HashMap<Preset, Register>,
    pub instructions: Vec<Instruction>,
}

/// Resolves the names in a kernel's operands.
pub struct Names<'t> {
    entry: &'t Entry<'t>,
    shared: Option<&'t str>,
    labels: HashMap<&'t str, usize>,
    declared: HashMap<String, Register>,
    presets: HashMap<Preset, Register>,
    registers: usize,
}

/// Decodes a module. Returns its architecture, without `sm_`, and its kernels.
pub fn load(text: &str) -> Result<(String, Vec<Kernel>)> {
    let text = syntax::without_comments(text);
    let module = syntax::parse(&text)?;
    let kernels = module.entries.iter().map(|entry| decode(entry, module.shared));
    Ok((module.target.into(), kernels.collect::<Result<_>>()?))
}

fn decode<'t>(entry: &'t Entry<'t>, shared: Option<&'t str>) -> Result<Kernel> {
    let (labels, declared, presets) = Default::default();
    let mut names = Names { entry, shared, labels, declared, presets, registers: 0 };
    let mut texts = Vec::new();
    names.declare("_");
    for statement in &entry.body {
        match statement {
            Statement::Label(label) => _ = names.labels.insert(label, texts.len()),
            Statement::Registers(name) => names.declare(name),
            Statement::Instruction(text) => texts.push(text),
        }
    }
    let instruction = |text: &Text<'_>| {
        let failed = |why| format!("{why} in `{}` of {}", text.whole, entry.name);
        let guard = text
            .guard
            .map(|name| Ok((names.target(name.trim_start_matches('!'))?, !name.starts_with('!'))));
        Ok(Instruction {
            guard: guard.transpose().map_err(failed)?,
            action: instructions::decode(text, &mut names).map_err(failed)?,
            text: text.whole.into(),
        })
    };
    Ok(Kernel {
        name: entry.name.into(),
        pointers: entry.parameters.iter().map(|&(_, is_pointer)| is_pointer).collect(),
        threads: entry.threads,
        instructions: texts.into_iter().map(instruction).collect::<Result<_>>()?,
        registers: names.registers,
        presets: names.presets,
    })
}

impl Names<'_> {
    fn declare(&mut self, name: &str) {
        let family = name.strip_suffix('>').and_then(|it| it.split_once('<'));
        let all = match family.and_then(|(stem, count)| Some((stem, syntax::literal(count)?))) {
            Some((stem, count)) => (0..count).map(|n| format!("{stem}{n}")).collect(),
            None => vec![name.to_owned()],
        };
        for name in all {
            self.declared.insert(name, self.registers);
            self.registers += 1;
        }
    }

    pub fn label(&self, name: &str) -> Result<usize> {
        self.labels.get(name).copied().ok_or_else(|| format!("unknown label `{name}`"))
    }

    /// A register that may be written.
    pub fn target(&self, name: &str) -> Result<Register> {
        self.declared.get(name).copied().ok_or_else(|| format!("unknown register `{name}`"))
    }

    pub fn source(&mut self, text: &str) -> Result<Register> {
        // A parameter's name stands for its address in the state space of parameters.
        let parameter = self.entry.parameters.iter().position(|it| it.0 == text);
        Ok(match (text, syntax::literal(text).or(parameter.map(|n| 8 * n as u64))) {
            (_, Some(bits)) => self.preset(Preset::Literal(bits)),
            ("%tid.x", _) => self.preset(Preset::Thread),
            ("%ctaid.x", _) => self.preset(Preset::Block),
            _ if Some(text) == self.shared => self.preset(Preset::Literal(SHARED_START)),
            _ => self.target(text)?,
        })
    }

    fn preset(&mut self, value: Preset) -> Register {
        *self.presets.entry(value).or_insert_with(|| {
            self.registers += 1;
            self.registers - 1
        })
    }

    /// The elements of a vector such as `{%r1, %r2}`, or else one operand.
    pub fn vector(&mut self, text: &str) -> Result<Vec<Register>> {
        let inner = text.trim_start_matches('{').trim_end_matches('}');
        syntax::list(inner).into_iter().map(|item| self.source(item)).collect()
    }

    /// The base and the offset of an address such as `[%rd1+-8]`.
    pub fn address(&mut self, text: &str) -> Result<(Register, u64)> {
        let inner = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let parts = inner.map(|it| it.split_once('+').unwrap_or((it, "0")));
        match parts.map(|(base, offset)| (base, syntax::literal(offset))) {
            Some((base, Some(offset))) => Ok((self.source(base)?, offset)),
            _ => Err(format!("`{text}` is not an address")),
        }
    }
}
