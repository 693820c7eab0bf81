// Package browsertest drives the console in headless Chromium. It is a module of its own,
// which keeps the browser driver out of users' dependencies.
//
// With MILLPOND_SCREENSHOTS naming a directory, the test saves a picture of each page there.
package browsertest
