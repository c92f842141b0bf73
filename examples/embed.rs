//! Compares sentences by meaning, with all-MiniLM-L6-v2.
//!
//! `cargo run --release --example embed -- "A cat sleeps." "The kitten naps." "Shares fell."`
//!
//! The first run downloads the model, 90 MB.

mod common;

use anyshape::{Model, Tensor};
use common::{Result, download};
use tokenizers::{Tokenizer, TruncationParams};

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";

/// The length of the model's table of positions.
const MAX_TOKENS: usize = 512;

fn main() -> Result<()> {
    let sentences: Vec<String> = std::env::args().skip(1).collect();
    if sentences.len() < 2 {
        return Err("give two or more sentences to compare".into());
    }
    let mut tokenizer = Tokenizer::from_file(download(REPOSITORY, "tokenizer.json")?)?;
    let truncation = TruncationParams { max_length: MAX_TOKENS, ..Default::default() };
    // Each sentence runs at its own length, so there is no padding.
    tokenizer.with_padding(None).with_truncation(Some(truncation))?;
    let model = Model::load(download(REPOSITORY, "onnx/model.onnx")?)?;

    let embeddings: Vec<Vec<f32>> = sentences
        .iter()
        .map(|sentence| embed(&model, &tokenizer, sentence))
        .collect::<Result<_>>()?;
    for (i, j) in (0..sentences.len()).flat_map(|j| (0..j).map(move |i| (i, j))) {
        let similarity: f32 = embeddings[i].iter().zip(&embeddings[j]).map(|(a, b)| a * b).sum();
        println!("{similarity:6.3}  {:?}  {:?}", sentences[i], sentences[j]);
    }
    Ok(())
}

/// The mean of the tokens' vectors, scaled to length 1.
fn embed(model: &Model, tokenizer: &Tokenizer, sentence: &str) -> Result<Vec<f32>> {
    let tokens = tokenizer.encode(sentence, true)?;
    let row = |values: &[u32]| {
        let wide: Vec<i64> = values.iter().map(|&value| value.into()).collect();
        Tensor::new(&[1, wide.len()], &wide)
    };
    let outputs = model.run([
        ("input_ids", row(tokens.get_ids())?),
        ("attention_mask", row(tokens.get_attention_mask())?),
        ("token_type_ids", row(tokens.get_type_ids())?),
    ])?;
    let states = &outputs["last_hidden_state"];
    let mut sum = vec![0.0; states.shape()[2]];
    for token in states.as_slice::<f32>()?.chunks(sum.len()) {
        sum.iter_mut().zip(token).for_each(|(total, value)| *total += value);
    }
    let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
    Ok(sum.iter().map(|value| value / length).collect())
}
