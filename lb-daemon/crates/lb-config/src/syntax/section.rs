//! Declares the keys of a section, once each.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::{Form, Syntax};
use crate::reader::Table;

/// A table of the file, and the part of the model that it stands for. `section!` implements it.
pub trait Section: Serialize + JsonSchema {
    type Model;
    /// The enclosing section, if a default or a rule depends on it.
    type Parent;
    const KEYS: &[&str];
    /// Each with an example of its value.
    const REQUIRED: &[(&str, &str)];

    /// Every key at its default. The required ones have placeholders.
    fn defaults(parent: &Self::Parent) -> Self::Model;

    /// Reads each key alone, and says whether every required one had a value.
    fn read_keys(table: &Table<'_>, parent: &Self::Parent) -> (Self::Model, bool);

    fn show(model: &Self::Model, parent: &Self::Parent, form: Form) -> Self;

    /// The keys whose default is a constant, with that default.
    fn schema_defaults() -> Vec<(&'static str, Option<Json>)>;

    fn is_required(key: &str) -> bool {
        Self::REQUIRED.iter().any(|(required, _)| *required == key)
    }

    /// Applies the rules between keys, and returns the model unless too much of it is missing.
    fn validate(
        _: &Table<'_>,
        model: Self::Model,
        _: &Self::Parent,
        complete: bool,
    ) -> Option<Self::Model> {
        complete.then_some(model)
    }

    fn read(table: &Table<'_>, parent: &Self::Parent) -> Option<Self::Model> {
        let missing =
            Self::REQUIRED.iter().filter(|(key, example)| !table.require(key, example)).count();
        let (model, complete) = Self::read_keys(table, parent);
        Self::validate(table, model, parent, complete && missing == 0)
    }
}

/// Declares a section: a serde type with a field for each key, and its [`Section`].
///
/// A key is declared as `key => field: Syntax`, where `field` is the model's. Its doc comment
/// becomes its description in the schema. These may follow, in this order:
///
/// | Clause | Meaning |
/// |---|---|
/// | `= VALUE` | The default. Without it, the default is that of the field's type |
/// | `, follows VALUE` | A default that is made from other keys, or from the parent |
/// | `, required "EXAMPLE"` | The key must be given, and `= VALUE` is only a placeholder |
/// | `, at_most(LIMIT, "things")` | The longest that the list may be |
/// | `, written(WHEN)` | The writer prints the key even at its default |
///
/// `key: Syntax` declares a key with no field, which another key or a rule reads. It is shown
/// only with `, shows(VALUE, DEFAULT)`. `without_key { field: VALUE, .. }` gives the model's other
/// fields. A last line `validate FUNCTION` names the section's rules.
macro_rules! section {
    (
        $(#[$attribute:meta])*
        $name:ident($this:ident: $model:ident, $parent:ident: $parent_type:ty) {$(
            $(#[doc = $doc:literal])*
            $key:ident
            $(: $bare:ty $(, shows($shown:expr, $usual:expr))?)?
            $(
                => $field:ident: $syntax:ty
                $(= $default:expr)?
                $(, follows $follows:expr)?
                $(, required $example:literal)?
                $(, at_most($limit:expr, $things:literal))?
                $(, written($written:expr))?
            )?;
        )+}
        $(without_key { $($other:ident: $other_value:expr),+ })?
        $(validate $validate:path)?
    ) => {
        #[derive(serde::Serialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(transform = $crate::syntax::complete_schema::<$name>)]
        $(#[$attribute])*
        pub struct $name {$(
            $(#[doc = $doc])*
            #[serde(skip_serializing_if = "crate::syntax::Key::is_left_out")]
            pub $key: $crate::syntax::Key<$($syntax)? $($bare)?>,
        )+}

        const _: () = {
            #[allow(unused_imports, reason = "not every section uses every clause")]
            use $crate::syntax::{AsContext, Count, Form, Key, Section, Syntax, first, key_name};

            fn constant_defaults() -> $model {
                $model {
                    $($($field: first!($($default,)? Default::default()),)?)+
                    $($($other: $other_value,)+)?
                }
            }

            #[allow(unused, reason = "not every section uses every clause")]
            impl Section for $name {
                type Model = $model;
                type Parent = $parent_type;
                const KEYS: &[&str] = &[$(key_name!($key)),+];
                const REQUIRED: &[(&str, &str)] = &[$($($((key_name!($key), $example),)?)?)+];

                fn defaults($parent: &$parent_type) -> $model {
                    let mut model = constant_defaults();
                    let $this = &mut model;
                    $($($($this.$field = $follows;)?)?)+
                    model
                }

                fn read_keys(
                    table: &$crate::reader::Table<'_>,
                    $parent: &$parent_type,
                ) -> ($model, bool) {
                    let (mut model, mut complete) = (constant_defaults(), true);
                    let $this = &mut model;
                    $($(
                        let key = key_name!($key);
                        let read = <$syntax as Syntax>::read(table, key, (*$this).as_context());
                        let $field = read.map(|value| $this.$field = value).is_some();
                        complete &= $field || !Self::is_required(key);
                        $(table.at(key).at_most(Count::count(&$this.$field), $limit, $things);)?
                    )?)+
                    $($($(if !$field {
                        $this.$field = $follows;
                    })?)?)+
                    (model, complete)
                }

                fn show($this: &$model, $parent: &$parent_type, form: Form) -> Self {
                    let constant = constant_defaults();
                    Self {$(
                        $key: $({
                            let is_default = $this.$field == first!($($follows,)? constant.$field)
                                && !Self::is_required(key_name!($key))
                                $(&& !$written)?;
                            Key::new(&$this.$field, $this.as_context(), is_default, form)
                        })? $(first!(
                            $(Key::<$bare>::new(&$shown, &(), PartialEq::eq(&$shown, &$usual), form),)?
                            Key::<$bare>::LeftOut
                        ))?,
                    )+}
                }

                fn schema_defaults() -> Vec<(&'static str, Option<serde_json::Value>)> {
                    vec![$($($(
                        (key_name!($key), <$syntax as Syntax>::schema_default(&$default)),
                    )?)?)+]
                }

                $(fn validate(
                    table: &$crate::reader::Table<'_>,
                    model: $model,
                    parent: &$parent_type,
                    complete: bool,
                ) -> Option<$model> {
                    $validate(table, model, parent, complete)
                })?
            }
        };
    };
}

/// The first of the alternatives that an optional clause leaves.
macro_rules! first {
    ($first:expr $(, $other:expr)*) => {
        $first
    };
}

macro_rules! key_name {
    (r#type) => {
        "type"
    };
    ($key:ident) => {
        stringify!($key)
    };
}

pub(crate) use {first, key_name, section};

/// For a `written` clause.
pub const ALWAYS: bool = true;

/// Adds what the derived schema cannot know: defaults, required keys, and that a table may be empty.
pub fn complete_schema<S: Section>(schema: &mut Schema) {
    schema.insert("type".into(), json!(["object", "null"]));
    schema.remove("required");
    if !S::REQUIRED.is_empty() {
        schema.insert("required".into(), S::REQUIRED.iter().map(|(key, _)| *key).collect());
    }
    for (key, default) in S::schema_defaults() {
        if let Some(default) = default.filter(|_| !S::is_required(key))
            && let Some(property) = schema.pointer_mut(&format!("/properties/{key}"))
        {
            property["default"] = default;
        }
    }
}

/// For a section whose required keys can come from elsewhere.
pub fn require_nothing(schema: &mut Schema) {
    schema.remove("required");
}

/// A key that holds a section.
pub struct Nested<S>(S);

impl<S: Section> Syntax for Nested<S> {
    type Value = S::Model;
    type Context = S::Parent;
    type Shown = S;

    fn read(table: &Table<'_>, key: &str, parent: &S::Parent) -> Option<S::Model> {
        S::read(&table.table(key, S::KEYS)?, parent)
    }

    fn show(model: &S::Model, parent: &S::Parent, form: Form) -> S {
        S::show(model, parent, form)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<S>()
    }
}
