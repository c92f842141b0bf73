//! `com.example.Eigh`: the eigenvalues and eigenvectors of symmetric matrices, by nalgebra.
//!
//! As in NumPy, only the lower triangle is read, the values ascend, and the vectors are columns.
//! `cargo build --release -p anyshape-plugin --example eigh` makes the library.

use anyshape_plugin::{Call, Operator, Result};
use nalgebra::{DMatrix, SymmetricEigen};

/// The QR algorithm takes two or three steps for each eigenvalue. LAPACK gives up after as many.
const STEPS: usize = 30;

fn eigh(call: &Call) -> Result<()> {
    let matrices = call.input::<f32>(0)?;
    let (mut values, mut vectors) = (call.output::<f32>(0)?, call.output::<f32>(1)?);
    let n = matrices.shape()[matrices.shape().len() - 1];
    if matrices.is_empty() {
        return Ok(());
    }
    let batch = matrices.chunks(n * n).zip(values.chunks_mut(n)).zip(vectors.chunks_mut(n * n));
    call.parallel(batch, |((matrix, values), vectors)| {
        let matrix = DMatrix::from_row_slice(n, n, matrix).lower_triangle().cast::<f64>();
        if !matrix.iter().all(|element| element.is_finite()) {
            return Err("a matrix has an element that is not finite".into());
        }
        let found = SymmetricEigen::try_new(matrix, f64::EPSILON, STEPS * n);
        let found = found.ok_or("the eigenvalues did not converge")?;
        let mut order: Vec<usize> = (0..n).collect();
        order.sort_by(|&a, &b| found.eigenvalues[a].total_cmp(&found.eigenvalues[b]));
        for (column, source) in order.into_iter().enumerate() {
            values[column] = found.eigenvalues[source] as f32;
            for row in 0..n {
                vectors[row * n + column] = found.eigenvectors[(row, source)] as f32;
            }
        }
        Ok(())
    })
}

anyshape_plugin::export![Operator::new(
    "com.example.Eigh",
    "f32[..., n, n] -> f32[..., n], f32[..., n, n]",
    eigh
)];
