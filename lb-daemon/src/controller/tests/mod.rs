mod backends;
mod desired;
