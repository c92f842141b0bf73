//! Float formats of 8 bits or fewer. The interpreters convert with this description, and the
//! conversion kernels are generated from it.

use crate::DType;

/// The layout of a small float format: an optional sign bit, above the encoding of the magnitude.
#[derive(Clone, Copy, Debug)]
pub struct Minifloat {
    /// The number of mantissa bits.
    pub mantissa: i32,
    /// The exponent bias.
    pub bias: i32,
    /// The mask of the sign bit, or 0. An unsigned format has no zero and no subnormal numbers
    /// either.
    pub sign: u8,
    /// The encoding of the greatest finite value.
    pub most: u8,
    /// The encoding that an overflow gets: infinity, NaN, or `most` in a format with neither.
    pub overflow: u8,
    /// The encoding of NaN. If that is the sign bit alone, the format has no negative zero.
    pub nan: u8,
}

impl Minifloat {
    /// The layout of `dtype`, if it is such a float.
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa, bias, [sign, most, overflow, nan]) = match dtype {
            DType::F8E4M3FN => (3, 7, [0x80, 0x7e, 0x7f, 0x7f]),
            DType::F8E4M3FNUZ => (3, 8, [0x80, 0x7f, 0x80, 0x80]),
            DType::F8E5M2 => (2, 15, [0x80, 0x7b, 0x7c, 0x7e]),
            DType::F8E5M2FNUZ => (2, 16, [0x80, 0x7f, 0x80, 0x80]),
            DType::F8E8M0 => (0, 127, [0, 0xfe, 0xff, 0xff]),
            DType::F4E2M1 => (1, 1, [0x8, 0x7, 0x7, 0]),
            _ => return None,
        };
        Some(Self { mantissa, bias, sign, most, overflow, nan })
    }

    /// Whether the code `overflow` is infinity.
    pub fn has_infinity(self) -> bool {
        self.most < self.overflow && self.overflow < self.nan
    }

    /// The greatest finite value.
    pub fn greatest(self) -> f64 {
        self.value(self.most)
    }

    /// The exponent of the least normal number.
    pub fn least_exponent(self) -> i32 {
        i32::from(self.sign != 0) - self.bias
    }

    /// Decodes `code`.
    pub fn value(self, code: u8) -> f64 {
        let size = code & !self.sign;
        let magnitude = match i32::from(size) {
            _ if size == self.overflow && self.has_infinity() => f64::INFINITY,
            _ if size > self.most || code == self.sign && code == self.nan => f64::NAN,
            size if self.sign == 0 => libm::ldexp(1.0, size - self.bias),
            size => {
                let doublings = (size >> self.mantissa).max(1) - 1;
                let steps = size - (doublings << self.mantissa);
                libm::ldexp(steps.into(), self.least_exponent() + doublings - self.mantissa)
            }
        };
        if code & self.sign == 0 { magnitude } else { -magnitude }
    }

    /// Encodes the value nearest to `x`, with ties to an even mantissa. An unsigned format has only
    /// powers of two: ties round up, and a value that is not positive is NaN.
    pub fn code(self, x: f32) -> u8 {
        if x.is_nan() || self.sign == 0 && x <= 0.0 {
            return self.nan;
        }
        let magnitude = f64::from(x.abs().min(f32::MAX));
        let exponent = libm::ilogb(magnitude).max(self.least_exponent());
        let steps = libm::ldexp(magnitude, self.mantissa - exponent).round_ties_even() as i32;
        let size = ((exponent + self.bias - 1) << self.mantissa) + steps;
        let size = size.clamp(0, self.overflow.into()) as u8;
        let has_sign = x.is_sign_negative() && (size != 0 || self.nan != self.sign);
        if has_sign { size | self.sign } else { size }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranges_are_those_of_the_standards() {
        let ranges = [
            (DType::F8E4M3FN, -9, 448.0),
            (DType::F8E4M3FNUZ, -10, 240.0),
            (DType::F8E5M2, -16, 57344.0),
            (DType::F8E5M2FNUZ, -17, 57344.0),
            (DType::F8E8M0, -126, 2f64.powi(127)),
            (DType::F4E2M1, -1, 6.0),
        ];
        for (dtype, exponent, greatest) in ranges {
            let format = Minifloat::of(dtype).unwrap();
            assert_eq!((format.value(1), format.greatest()), (2f64.powi(exponent), greatest));
            for code in (0..=format.sign | format.most).filter(|&it| !format.value(it).is_nan()) {
                assert_eq!(format.code(format.value(code) as f32), code, "{dtype}");
            }
        }
    }
}
