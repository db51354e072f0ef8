cmake_minimum_required(VERSION 3.25)
project(train_from_disk LANGUAGES CXX)

find_package(overspill REQUIRED)

add_executable(train train.cc)
target_link_libraries(train PRIVATE overspill::overspill)
