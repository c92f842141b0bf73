//! Streams an answer from SmolLM2-135M, with keys and values that grow in place.
//!
//! `cargo run --release --example generate -- "Why is the sky blue?" [MODEL.onnx]`
//!
//! Without a model's path, the first run downloads it: 540 MB. Any export will do whose cache is
//! called `past_key_values.*` and `present.*`.

mod common;

use std::io::Write;
use std::time::Instant;

use anyshape::{Model, Options, State, Tensor};
use common::{Result, download};
use tokenizers::Tokenizer;

const REPOSITORY: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const MAX_TOKENS: usize = 200;

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let question = args.next().ok_or("give a question to answer")?;
    let path = args
        .next()
        .map_or_else(|| download(REPOSITORY, "onnx/model.onnx"), |path| Ok(path.into()))?;
    let tokenizer = Tokenizer::from_file(download(REPOSITORY, "tokenizer.json")?)?;
    let model = Options::new().bind("present.*", "past_key_values.*").load(path)?;

    let prompt = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    let mut tokens = tokenizer.encode(prompt, false)?.get_ids().to_vec();
    let (mut state, mut text) = (model.new_state()?, tokenizer.decode_stream(true));
    let (start, asked, mut seen) = (Instant::now(), tokens.len(), 0);
    while tokens.len() < asked + MAX_TOKENS {
        let next = likeliest(&model, &mut state, &tokens, seen)?;
        if Some(next) == tokenizer.token_to_id("<|im_end|>") {
            break;
        }
        print!("{}", text.step(next)?.unwrap_or_default());
        std::io::stdout().flush()?;
        seen = tokens.len();
        tokens.push(next);
    }
    println!("\n\n{} tokens in {:.1?}", tokens.len() - asked, start.elapsed());
    Ok(())
}

/// The token to follow `tokens`, of which the state holds the first `seen`.
fn likeliest(model: &Model, state: &mut State, tokens: &[u32], seen: usize) -> Result<u32> {
    let row = |values: Vec<i64>| Tensor::new(&[1, values.len()], &values);
    let mut inputs = vec![
        ("input_ids", row(tokens[seen..].iter().map(|&token| token.into()).collect())?),
        ("attention_mask", row(vec![1; tokens.len()])?),
        ("position_ids", row((seen as i64..tokens.len() as i64).collect())?),
    ];
    inputs.retain(|(name, _)| model.inputs().iter().any(|port| port.name() == *name));
    let outputs = model.run_with_state(inputs, state)?;
    let logits = outputs.get("logits").ok_or("the model has no output `logits`")?;
    let last = &logits.as_slice::<f32>()?[logits.len() - logits.shape()[2]..];
    Ok((0..).zip(last).max_by(|a, b| a.1.total_cmp(b.1)).ok_or("the model has no tokens")?.0)
}
