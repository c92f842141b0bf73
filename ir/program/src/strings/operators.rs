//! The built-in operators on strings. Each takes vectors.

use anyshape_core::{Element, Tensor};

use super::patterns::Pattern;
use super::{Packed, Result, numbers, pack, unpack};
use crate::Attributes;
use crate::host::{HostOperator, integer, operators};

pub const OPERATORS: &[HostOperator] = operators! {
    change_case: "i64[n], u8[b] -> i64[n], u8[bytes]",
    concat_strings: "i64[n], u8[a], i64[n], u8[b] -> i64[n], u8[bytes]",
    find_strings: "i64[n], u8[a], i64[k], u8[b] -> i64[n]",
    format_numbers: "T[n] -> i64[n], u8[bytes]",
    hash_strings: "i64[n], u8[b] -> u32[n]",
    match_strings: "i64[n], u8[b] -> bool[n]",
    parse_floats: "i64[n], u8[b] -> f64[n]",
    parse_integers: "i64[n], u8[b] -> i64[n]",
    rank_strings: "i64[n], u8[b] -> i64[n]",
    split_strings: "i64[n], u8[b] -> i64[n, parts], u8[bytes], i64[n]",
    tokenize: "i64[n], u8[b] -> i64[n, tokens], u8[bytes], i64[n]",
};

/// The strings that the first two of `args` hold.
fn strings(args: &[Tensor]) -> Result<Vec<&str>> {
    let [starts, utf8, ..] = args else { return Err("it needs strings".into()) };
    unpack(starts, utf8)
}

/// An attribute that holds UTF-8. It is empty if it is left out.
fn text<'a>(attributes: &'a Attributes, name: &str) -> Result<&'a str> {
    let bytes = attributes.get(name).map_or(&[][..], Tensor::as_bytes);
    str::from_utf8(bytes).map_err(|_| format!("`{name}` is not UTF-8"))
}

fn vector<T: Element>(values: impl IntoIterator<Item = Result<T>>) -> Result<Vec<Tensor>> {
    let values: Vec<T> = values.into_iter().collect::<Result<_>>()?;
    Ok(vec![Tensor::new(&[values.len()], &values).map_err(|error| error.to_string())?])
}

/// Maps each character to one other, as the C library does, so `ß` has no upper case.
fn change_case(args: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>> {
    let (all, is_upper) = (strings(args)?, integer(attributes, "upper") == Some(1));
    let change = |c: char| match c.to_uppercase() {
        _ if !is_upper => c.to_lowercase().next().unwrap_or(c),
        mut upper if upper.len() == 1 => upper.next().unwrap_or(c),
        _ => c,
    };
    pack(&[all.len()], all.iter().map(|text| text.chars().map(change).collect::<String>()))
}

fn concat_strings(args: &[Tensor], _: &Attributes) -> Result<Vec<Tensor>> {
    let (first, second) = (strings(args)?, strings(&args[2..])?);
    pack(&[first.len()], first.iter().zip(second).map(|(a, b)| [a, b].concat()))
}

/// The position of each of the first strings among the second, which are sorted, or else -1.
fn find_strings(args: &[Tensor], _: &Attributes) -> Result<Vec<Tensor>> {
    let [starts, utf8, key_starts, key_utf8] = args else { return Err("it needs keys".into()) };
    let (wanted, keys) = (Packed::new(starts, utf8)?, Packed::new(key_starts, key_utf8)?);
    vector((0..wanted.starts.len()).map(|position| {
        let (wanted, mut range) = (wanted.get(position)?, 0..keys.starts.len());
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            match keys.get(middle)?.cmp(wanted) {
                std::cmp::Ordering::Less => range.start = middle + 1,
                std::cmp::Ordering::Equal => return Ok(middle as i64),
                std::cmp::Ordering::Greater => range.end = middle,
            }
        }
        Ok(-1)
    }))
}

fn format_numbers(args: &[Tensor], _: &Attributes) -> Result<Vec<Tensor>> {
    let all = args.first().ok_or("it needs numbers")?;
    pack(&[all.len()], all.scalars().map(numbers::format))
}

/// The 32-bit MurmurHash3 of each string.
fn hash_strings(args: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>> {
    let seed = integer(attributes, "seed").unwrap_or(0) as u32;
    let hash = |text: &str| murmur3::murmur3_32(&mut text.as_bytes(), seed);
    vector(strings(args)?.into_iter().map(|text| hash(text).map_err(|error| error.to_string())))
}

fn match_strings(args: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>> {
    let pattern = Pattern::new(attributes.get("pattern"))?;
    vector(strings(args)?.into_iter().map(|text| Ok(pattern.matches_all_of(text))))
}

fn parse_floats(args: &[Tensor], _: &Attributes) -> Result<Vec<Tensor>> {
    vector(strings(args)?.into_iter().map(numbers::parse_float))
}

fn parse_integers(args: &[Tensor], _: &Attributes) -> Result<Vec<Tensor>> {
    vector(strings(args)?.into_iter().map(numbers::parse_integer))
}

/// For each string, the number of distinct strings that sort before it.
fn rank_strings(args: &[Tensor], _: &Attributes) -> Result<Vec<Tensor>> {
    let all = strings(args)?;
    let mut sorted = all.clone();
    sorted.sort_unstable();
    sorted.dedup();
    vector(all.iter().map(|text| Ok(sorted.partition_point(|other| other < text) as i64)))
}

/// `rows` as a matrix that is padded with `padding`, and then the length of each row.
fn padded(rows: &[Vec<&str>], padding: &str) -> Result<Vec<Tensor>> {
    let width = rows.iter().map(Vec::len).max().unwrap_or(0);
    let fill = |row: usize| (0..width).map(move |at| rows[row].get(at).copied().unwrap_or(padding));
    let matrix = pack(&[rows.len(), width], (0..rows.len()).flat_map(fill))?;
    Ok([matrix, vector(rows.iter().map(|row| Ok(row.len() as i64)))?].concat())
}

/// Splits at a delimiter, or without one at runs of spaces.
fn split_strings(args: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>> {
    let delimiter = text(attributes, "delimiter")?;
    let splits = integer(attributes, "maxsplit").and_then(|most| usize::try_from(most).ok());
    let most = splits.map_or(usize::MAX, |splits| splits + 1);
    let rows = strings(args)?.into_iter().map(|text| match (text, delimiter) {
        ("", _) => Vec::new(),
        (text, "") => words(text, most),
        _ => text.splitn(most, delimiter).collect(),
    });
    padded(&Vec::from_iter(rows), "")
}

/// At most `most` words of `text`, of which the last holds all that remains.
fn words(text: &str, most: usize) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), text.trim_matches(' '));
    while words.len() + 1 < most
        && let Some((word, after)) = rest.split_once(' ')
    {
        words.push(word);
        rest = after.trim_start_matches(' ');
    }
    words.extend((!rest.is_empty()).then_some(rest));
    words
}

/// `com.microsoft.Tokenizer`: the matches of a pattern, or the text between those of separators.
fn tokenize(args: &[Tensor], attributes: &Attributes) -> Result<Vec<Tensor>> {
    let least = integer(attributes, "mincharnum").unwrap_or(1).max(1) as usize;
    let mut rows: Vec<Vec<&str>> = strings(args)?.into_iter().map(|text| vec![text]).collect();
    if let Ok(pattern) = Pattern::new(attributes.get("token")) {
        rows.iter_mut().for_each(|row| *row = pattern.matches(row[0], least));
    }
    for separator in (0..).map_while(|number| attributes.get(&format!("separator{number}"))) {
        let pattern = Pattern::new(Some(separator))?;
        for row in &mut rows {
            *row = row.iter().flat_map(|text| pattern.split(text, least)).collect();
        }
    }
    if integer(attributes, "mark").is_some_and(|mark| mark != 0) && !rows.iter().all(Vec::is_empty)
    {
        rows.iter_mut().for_each(|row| *row = [&["\u{2}"], &row[..], &["\u{3}"]].concat());
    }
    padded(&rows, text(attributes, "pad_value")?)
}
