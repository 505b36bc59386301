// Runs a model with an exported operator library, and no Python: main LIBRARY MODEL NUMBER...
#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <string>
#include <vector>

int main(int count, char** arguments) try {
  if (count < 4) {
    std::fprintf(stderr, "usage: %s LIBRARY MODEL NUMBER...\n", arguments[0]);
    return 2;
  }
  Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  Ort::Session session(environment, arguments[2], options);

  std::vector<float> numbers;
  for (int i = 3; i < count; i++) numbers.push_back(std::stof(arguments[i]));
  const int64_t length = static_cast<int64_t>(numbers.size());
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto x = Ort::Value::CreateTensor(memory, numbers.data(), numbers.size(), &length, 1);

  const char *input = "x", *output = "y";
  auto results = session.Run(Ort::RunOptions(), &input, &x, 1, &output, 1);
  for (int64_t i = 0; i < length; i++) std::printf("%.9g\n", results[0].GetTensorData<float>()[i]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
