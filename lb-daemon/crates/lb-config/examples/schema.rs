//! Prints the configuration's schema:
//! `cargo run -p lb-config --example schema > packaging/fairlead.schema.json`

fn main() {
    print!("{}", lb_config::schema());
}
