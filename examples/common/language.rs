//! Greedy generation with a chat model.

use std::io::Write;

use anyshape::{Model, Outputs, Tensor};
use tokenizers::Tokenizer;

use super::Result;

pub const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const MAX_TOKENS: usize = 200;

/// Writes the answer to `question` as it is made, and counts its tokens. `step` calls `model` with its state.
pub fn answer(
    model: &Model,
    tokenizer: &Tokenizer,
    question: &str,
    mut step: impl FnMut(Vec<(&'static str, Tensor)>) -> anyshape::Result<Outputs>,
    to: &mut impl Write,
) -> Result<usize> {
    let prompt = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    let mut tokens = tokenizer.encode(prompt, false)?.get_ids().to_vec();
    let (mut text, asked, mut seen) = (tokenizer.decode_stream(true), tokens.len(), 0);
    while tokens.len() < asked + MAX_TOKENS {
        let row = |values: Vec<i64>| Tensor::new(&[1, values.len()], &values);
        let mut inputs = vec![
            ("input_ids", row(tokens[seen..].iter().map(|&token| token.into()).collect())?),
            ("attention_mask", row(vec![1; tokens.len()])?),
            ("position_ids", row((seen as i64..tokens.len() as i64).collect())?),
        ];
        inputs.retain(|(name, _)| model.inputs().iter().any(|port| port.name() == *name));
        let next = likeliest(&step(inputs)?)?;
        if Some(next) == tokenizer.token_to_id("<|im_end|>") {
            break;
        }
        write!(to, "{}", text.step(next)?.unwrap_or_default())?;
        to.flush()?;
        seen = tokens.len();
        tokens.push(next);
    }
    Ok(tokens.len() - asked)
}

fn likeliest(outputs: &Outputs) -> Result<u32> {
    let logits = outputs.get("logits").ok_or("the model has no output `logits`")?;
    let last = &logits.as_slice::<f32>()?[logits.len() - logits.shape()[2]..];
    Ok((0..).zip(last).max_by(|a, b| a.1.total_cmp(b.1)).ok_or("the model has no tokens")?.0)
}
