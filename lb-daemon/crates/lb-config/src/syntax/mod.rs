//! What a key can hold. A [`Syntax`] reads a value, shows it and describes it in the schema.

mod lists;
mod scalars;
mod secret;
mod section;

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde_json::Value as Json;

use crate::reader::Table;
use crate::values::Problem;
use lb_core::model::{Config, Dns, Service};
pub use lists::*;
pub use scalars::*;
pub use secret::*;
pub use section::*;

/// How a configuration is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// For `check --json`: every key, and no secret.
    Full,
    /// For a file: secrets too, and no key that has its default.
    Brief,
}

pub trait Syntax {
    /// The type of the model's field.
    type Value;
    /// The section that the key is in, for a value that depends on the keys above it.
    type Context;
    type Shown: Serialize;

    /// `None` if the key is absent, or has a fault, which is reported.
    fn read(table: &Table<'_>, key: &str, context: &Self::Context) -> Option<Self::Value>;

    fn show(value: &Self::Value, context: &Self::Context, form: Form) -> Self::Shown;

    fn schema(generator: &mut SchemaGenerator) -> Schema;

    /// Whether a default of this value is shown as null.
    fn is_unset(_: &Self::Value) -> bool {
        false
    }

    /// What the schema says of a default of this value.
    fn schema_default(_: &Self::Value) -> Option<Json> {
        None
    }
}

/// A syntax of one word. It can be an item of a list too.
pub trait Scalar {
    type Value;

    fn parse(text: &str) -> Result<Self::Value, Problem>;

    fn to_json(value: &Self::Value, form: Form) -> Json;

    fn json_schema() -> Schema;
}

impl<S: Scalar> Syntax for S {
    type Value = S::Value;
    type Context = ();
    type Shown = Json;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<S::Value> {
        table.parse(key, S::parse)
    }

    fn show(value: &S::Value, (): &(), form: Form) -> Json {
        S::to_json(value, form)
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        S::json_schema()
    }

    fn schema_default(value: &S::Value) -> Option<Json> {
        Some(S::to_json(value, Form::Full))
    }
}

/// A key that has no value unless it is given.
pub struct Optional<S>(S);

impl<S: Syntax> Syntax for Optional<S> {
    type Value = Option<S::Value>;
    type Context = S::Context;
    type Shown = Option<S::Shown>;

    fn read(table: &Table<'_>, key: &str, context: &S::Context) -> Option<Self::Value> {
        S::read(table, key, context).map(Some)
    }

    fn show(value: &Self::Value, context: &S::Context, form: Form) -> Self::Shown {
        value.as_ref().map(|value| S::show(value, context, form))
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        S::schema(generator)
    }
}

/// A scalar that `off` or `none` can take the place of.
pub trait CanBeOff: Scalar {
    const OFF: &str = "off";

    fn means_off(_: &Self::Value) -> bool {
        false
    }
}

/// As [`Optional`], and `off` undoes a default.
pub struct OrOff<S>(S);

impl<S: CanBeOff> Syntax for OrOff<S> {
    type Value = Option<S::Value>;
    type Context = ();
    type Shown = Json;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<Self::Value> {
        let field = table.get(key)?;
        let value = if field.is_off() { None } else { field.parse(S::parse) };
        Some(value.filter(|value| !S::means_off(value)))
    }

    fn show(value: &Self::Value, (): &(), form: Form) -> Json {
        value.as_ref().map_or_else(|| S::OFF.into(), |value| S::to_json(value, form))
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        or_off(S::json_schema())
    }

    fn is_unset(value: &Self::Value) -> bool {
        value.is_none()
    }

    fn schema_default(value: &Self::Value) -> Option<Json> {
        value.as_ref().map(|value| S::to_json(value, Form::Full))
    }
}

pub fn or_off(schema: Schema) -> Schema {
    schemars::json_schema!({"anyOf": [schema, {"enum": ["off", "none", false]}]})
}

/// Hands a syntax its context: the section that the key is in, or nothing.
pub trait AsContext<C> {
    fn as_context(&self) -> &C;
}

impl<T> AsContext<()> for T {
    fn as_context(&self) -> &() {
        &()
    }
}

macro_rules! contexts {
    ($($model:ty),+) => {
        $(impl AsContext<$model> for $model {
            fn as_context(&self) -> &Self {
                self
            }
        })+
    };
}

contexts!(Config, Service, Dns);

/// One key of a section, as a file has it.
#[derive(Serialize)]
#[serde(untagged, bound = "")]
pub enum Key<S: Syntax> {
    LeftOut,
    Null,
    Given(S::Shown),
}

impl<S: Syntax> Key<S> {
    pub fn new(value: &S::Value, context: &S::Context, is_default: bool, form: Form) -> Self {
        match form {
            Form::Brief if is_default => Self::LeftOut,
            Form::Full if is_default && S::is_unset(value) => Self::Null,
            Form::Brief | Form::Full => Self::Given(S::show(value, context, form)),
        }
    }

    pub fn is_left_out(&self) -> bool {
        matches!(self, Self::LeftOut)
    }
}

impl<S: Syntax> JsonSchema for Key<S> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<S>().into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        S::schema(generator)
    }
}
