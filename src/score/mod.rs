//! Applies the weighted criteria of a dataset or of a `score` step to a finished trial, which gives the trial a score.

mod command;
mod content;
mod expression;
mod finding;
mod judge;
mod limiter;
mod pattern;
mod question;
mod room;
mod rubric;
mod scale;
mod scoring;
mod subject;

pub use command::Command;
pub use content::{Part, ToolUse};
pub use expression::Expression;
pub use judge::Judge;
pub use pattern::{Case, Expected, Pattern};
pub use question::{Question, Reading};
pub use room::{Room, RoomRequest};
pub use rubric::{Check, Criterion, Rubric, Rubrics};
pub use scale::Scale;
pub use scoring::{Scored, Scoring};
pub use subject::kept_at;
