//! Figures and verdicts, from the rows of one cell.

mod figures;
pub mod proof;
mod threshold;

pub use figures::{cell_result, cell_results};
pub use threshold::judge;
