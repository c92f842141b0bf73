//! Converts between numbers and strings as ONNX Runtime's Cast does, which is by the rules of C.

use anyshape_core::Scalar;

use super::Result;

/// The significant digits of a float.
const DIGITS: i32 = 8;

/// An integer in full, and a float as C's `%.8g` prints it.
pub fn format(value: Scalar) -> String {
    let x = value.to_f64();
    if !value.dtype().is_float() {
        return value.to_int().to_string();
    } else if !x.is_finite() {
        return x.to_string().replace("inf", "INF");
    }
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let scientific = format!("{x:.*e}", DIGITS as usize - 1);
    let (digits, exponent) = scientific.split_once('e').expect("the format has an exponent");
    match exponent.parse().expect("an exponent is an integer") {
        exponent @ -4..DIGITS => trimmed(&format!("{x:.*}", (DIGITS - 1 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", trimmed(digits)),
    }
}

/// The longest start of `text`, after any white space, that is a `T`.
fn leading<T: std::str::FromStr>(text: &str, is_part: impl Fn(char) -> bool) -> Result<T> {
    let rest = text.trim_ascii_start();
    let end = rest.find(|c| !is_part(c) && !"+-".contains(c)).unwrap_or(rest.len());
    // At most an unfinished `infinity` or exponent follows a number, unless the text is no number.
    let found = (1..=end).rev().take("infinity".len()).find_map(|end| rest[..end].parse().ok());
    found.ok_or_else(|| format!("{:?} is not a number", format!("{text:.40}")))
}

pub fn parse_float(text: &str) -> Result<f64> {
    if text.contains("0x") || text.contains("0X") {
        return Err("hexadecimal numbers are not supported".into());
    }
    leading(text, |c| c.is_ascii_digit() || ".aefinty".contains(c.to_ascii_lowercase()))
}

/// Reads an `i64` or a `u64`, and gives its bits.
pub fn parse_integer(text: &str) -> Result<i64> {
    let value: i128 = leading(text, |c| c.is_ascii_digit())?;
    let bits = i64::try_from(value).or_else(|_| u64::try_from(value).map(|bits| bits as i64));
    bits.map_err(|_| format!("{value} does not fit 64 bits"))
}
