use tracekiln::prelude::*;

use super::Row;

/// One product, one split, and a prime. In `f32`, PyTorch's own rounding of the longer ones passes the tolerance.
const PAIRS: &str = "f32[3,5,2]; ^f64[2,3,8,2]; f32[1,2]; f64[2,70,2]; f64[67,2]; f32[2,0,2]; f32[4,3]; i32[4,2]";

pub fn all() -> Vec<Vec<Row>> {
    rows! {
        Close {
            |x| x.fft(-1) => "view_as_real(torch.fft.fft(view_as_complex(x), dim=-1))", PAIRS;
            |x| x.fft(0) => "view_as_real(torch.fft.fft(view_as_complex(x.float()), dim=0)).to(x.dtype)",
                "f32[6,3,2]; f16[6,3,2]; bf16[6,3,2]";
        }
        Close { |x| x.ifft(-1) => "view_as_real(torch.fft.ifft(view_as_complex(x), dim=-1))", PAIRS; }
        Close {
            |x| x.rfft(-1) => "view_as_real(torch.fft.rfft(x, dim=-1))",
                "f32[3,6]; ^f64[2,3,7]; f32[1]; i32[2,4]; f64[2,66]; f64[67]; f32[2,0]; f32[]";
            |x| x.rfft(1) => "view_as_real(torch.fft.rfft(x, dim=1))", "f32[2,4,3]; f32[4]";
        }
        Close {
            |x| x.irfft(6, -1) => "torch.fft.irfft(view_as_complex(x), 6, -1)",
                "f32[3,4,2]; ^f64[2,7,2]; f32[2,2]; f32[4,3]";
            |x| [1, 67, 75].map(|n| x.irfft(n, 0)) => "[torch.fft.irfft(view_as_complex(x), n, 0) for n in (1, 67, 75)]",
                "f64[36,2,2]";
            |x| x.irfft(0, 0) => "torch.fft.irfft(view_as_complex(x), 0, 0)", "f32[3,2]";
        }
        Close {
            |x, w| x.stft(8, StftOptions::new().hop_length(3).window(w))
                => "torch.stft(x, 8, 3, len(w), w, return_complex=False)",
                "f32[2,13] f32[8]+; ^f64[9] f64[5]; f32[4] f32[8]; f32[9] f32[9]; f32[1,1,9] f32[8]; i32[9] i32[8]";
            |x| x.stft(5, StftOptions::new().center(false).normalized(true).onesided(false))
                => "torch.stft(x, 5, center=False, normalized=True, onesided=False, return_complex=False)",
                "f32[2,7]; f32[4]";
            |x| x.stft(4, StftOptions::new().pad_mode(0))
                => "torch.stft(x, 4, pad_mode='constant', return_complex=False)", "f32[2,3]";
            |x| x.stft(3, StftOptions::new()) => "torch.stft(x, 3, return_complex=False)", "f32[8]";
        }
        Close {
            |x| Tensor::hann_window(x.size(0), true, x.dtype()) => "torch.hann_window(len(x), True, dtype=x.dtype)",
                "f32[8]; f64[7]; f32[2]; f32[1]; f32[0]; i32[4]";
            |x| Tensor::hann_window(x.size(0), false, x.dtype()) => "torch.hann_window(len(x), False, dtype=x.dtype)",
                "f32[8]; f64[7]; f32[2]; f32[1]; f32[0]";
        }
        Close {
            |x| Tensor::hamming_window(x.size(0), false, x.dtype())
                => "torch.hamming_window(len(x), False, dtype=x.dtype)", "f32[8]; f64[7]; f32[1]";
        }
        Close {
            |x| Tensor::blackman_window(x.size(0), true, x.dtype())
                => "torch.blackman_window(len(x), True, dtype=x.dtype)", "f32[8]; f64[7]; f32[1]";
        }
    }
}
